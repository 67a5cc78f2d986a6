"""Objects that `http://` and `https://` URLs name."""
