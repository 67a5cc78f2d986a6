"""`Loader`: which epoch comes next, and the engine that feeds it."""
