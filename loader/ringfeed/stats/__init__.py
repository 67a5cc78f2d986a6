"""What a loader has done, and what limits it."""
