"""Turning blocks into the user's batches."""
