"""Encoded images, decoded to pixels of one size."""
