"""A rank's share of a source as chunks: read ahead in any order, and handed on in one."""
