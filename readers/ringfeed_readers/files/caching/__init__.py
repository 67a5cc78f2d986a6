"""`cache_dir=`: the bytes of stores' objects, kept on a local disk as they are read."""
