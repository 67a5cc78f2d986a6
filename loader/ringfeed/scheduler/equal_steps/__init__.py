"""Giving every rank the same number of steps."""
