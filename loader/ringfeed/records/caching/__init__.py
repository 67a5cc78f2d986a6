"""A cache's key, its files, and building and reading them."""
