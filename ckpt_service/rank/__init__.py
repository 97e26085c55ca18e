"""The Checkpointer, and all else that a training process does. Imports no Ray."""
