"""`Records`: what the data is."""
