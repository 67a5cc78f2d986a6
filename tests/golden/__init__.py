"""What earlier releases stored and offered, pinned. README.md says how to add to it."""
