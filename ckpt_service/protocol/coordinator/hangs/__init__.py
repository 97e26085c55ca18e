"""Noticing that a job stands still, finding the ranks that hold it up, and ending it if that was asked for."""
