"""A row for each file: class folders of images, of audio or of anything else."""
