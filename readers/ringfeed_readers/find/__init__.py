"""Finding the files that a user's paths name."""
