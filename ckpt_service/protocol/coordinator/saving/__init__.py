"""The coordinator's side of a save, from the ranks' join to the commit."""
