"""Turning rows into the batch that the training loop receives."""
