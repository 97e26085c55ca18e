"""Optimizer state, under the names of its parameters."""
