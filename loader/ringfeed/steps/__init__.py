"""What is done to each chunk before the shuffle."""
