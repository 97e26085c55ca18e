"""A rank's side of a restore."""
