"""Decoded frames and frozen outputs, kept on disk."""
