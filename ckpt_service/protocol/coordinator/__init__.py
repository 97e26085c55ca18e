"""The coordinator, which commands a job's saves and restores."""
