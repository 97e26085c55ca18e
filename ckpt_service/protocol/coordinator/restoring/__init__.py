"""The coordinator's side of a restore."""
