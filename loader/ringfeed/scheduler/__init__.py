"""Deciding what the workers do next. It runs in the training process, and touches no row."""
