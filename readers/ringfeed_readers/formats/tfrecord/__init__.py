"""The `tfrecord` format."""
