"""Which rows make a batch: where batches are cut, and how rows are arranged in buckets."""
