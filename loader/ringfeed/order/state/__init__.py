"""How far a loader has got, and the plain data that this is saved as."""
