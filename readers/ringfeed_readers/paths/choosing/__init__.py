"""Which of the files that were found are the data, and whether they can be read as they are."""
