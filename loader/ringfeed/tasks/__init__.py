"""What workers do: read splits into chunks, and collate chunks into batches."""
