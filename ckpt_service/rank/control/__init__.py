"""What reaches a rank from outside its loop: the coordinator's ballots, signals, and the end of the process."""
