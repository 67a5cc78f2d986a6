"""Files as streams of bytes: local or remote, plain or compressed."""
