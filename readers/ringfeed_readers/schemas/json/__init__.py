"""JSON's values as Arrow types."""
