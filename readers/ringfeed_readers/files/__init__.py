"""Files as streams of bytes: local or remote, plain or compressed."""

from .file import File

__all__ = ["File"]
