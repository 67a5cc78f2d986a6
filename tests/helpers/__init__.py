"""What the tests share: writers of files, and ways to run and watch processes."""
