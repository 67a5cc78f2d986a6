"""A client for each kind of store, and what they share: retries, and the hiding of secrets."""
