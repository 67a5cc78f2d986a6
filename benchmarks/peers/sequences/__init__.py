"""Peers for token files and for chats."""
