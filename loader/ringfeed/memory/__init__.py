"""Shared memory, and how batches lie in it."""
