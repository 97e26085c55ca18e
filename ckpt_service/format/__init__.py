"""What a checkpoint is made of. Imports no torch and does no I/O; docs/format.md specifies it."""
