"""The `parquet` format."""
