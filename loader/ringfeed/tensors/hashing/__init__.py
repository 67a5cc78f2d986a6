"""`Hash`: ids of any spelling as rows of an embedding table."""
