"""Listing files that are a row each, with no lookup of any one of them on a disk."""
