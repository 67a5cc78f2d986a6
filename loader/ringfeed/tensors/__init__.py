"""Making tensors of columns."""
