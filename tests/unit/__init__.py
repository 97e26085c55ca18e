"""One part at a time, with no services."""
