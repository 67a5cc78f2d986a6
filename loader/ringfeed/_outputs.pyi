SLOTS: int
HANDLER: object

def set_handler(handler: object, /) -> object:
    """Have NumPy allocate through `handler` in this thread, and give the one that it had."""

def offer(slot: int, address: int, capacity: int, /) -> None:
    """Let `HANDLER` give this memory to an array of over half its size. 0 withdraws the offer."""

def used(slot: int, /) -> int:
    """The size of the array that owns a slot's memory, or 0."""
