"""The `jsonl` format."""
