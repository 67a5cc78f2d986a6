"""What users' functions make of a batch, and how that travels to the training loop."""
