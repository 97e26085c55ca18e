"""Matching what such a file holds to the keys and names of a state."""
