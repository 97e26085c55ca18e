"""Starting and finding Ray, and calling through it."""
