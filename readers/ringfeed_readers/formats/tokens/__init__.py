"""Windows of a flat array of token ids."""
