"""What the commands share: running, timing and checking a trial, and reporting it."""
