"""A source as a stream of rows: window after window, each in its own seeded order."""
