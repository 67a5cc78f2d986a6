"""How much of a batch of chats is padding, and how fast `tokenize` is beside its library."""
