"""One schema over many files."""
