"""`Pad`: rows stay ragged until they are finished, so padding takes no room in a window."""
