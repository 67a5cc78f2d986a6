"""Feed PyTorch from files as they are."""
