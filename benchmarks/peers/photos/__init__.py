"""The peers for photos: loaders, and the functions that they run on each JPEG."""
