"""The `tar` format."""
