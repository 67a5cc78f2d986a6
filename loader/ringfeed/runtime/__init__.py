"""Processes, shared memory and the operating system."""
