"""Several checkpoints read as one, which has the mean of their weights."""
