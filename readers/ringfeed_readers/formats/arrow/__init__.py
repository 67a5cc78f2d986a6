"""The `arrow` format."""
