"""The `recordio` format."""
