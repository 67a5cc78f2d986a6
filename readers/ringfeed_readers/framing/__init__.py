"""Cutting streams of bytes into frames of whole records."""
