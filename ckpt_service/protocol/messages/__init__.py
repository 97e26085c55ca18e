"""What ranks, keepers and the coordinator tell each other. None of it needs torch to be read."""
