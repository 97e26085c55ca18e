"""What the coordinator tells of its job: to the log, `status`, followers and the job's record."""
