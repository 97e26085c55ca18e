"""Where a run's time went, from the records of its jobs."""
