"""From the sources' rows to batches in rings."""
