"""Host memory: the buffers that a trainer and its keeper share, and how much more there is. Imports no torch."""
