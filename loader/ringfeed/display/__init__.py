"""Showing records and progress to people, in a terminal or a notebook."""
