"""The `npy` format."""
