"""Reading chunks, shuffling them in windows and cutting batches, on a pool of workers."""
