"""Columns by their types: those that the kernel decodes, and INT96 timestamps."""
