"""Other libraries' ways to read tables. Each shuffles clicks only within a block."""
