"""Object stores, and runs and checkpoints in them. Imports no torch."""
