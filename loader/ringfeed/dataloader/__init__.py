"""torch's DataLoader, with its very batches, on ringfeed's workers and rings."""
