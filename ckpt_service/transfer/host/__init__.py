"""Pinned host memory, and copies between it and a GPU."""
