"""One module or package for each format. It imports none, so a worker loads only its own."""
