"""Seeded faults and damage. The tests run a few of each, and `python -m tests.faults` as many as you like."""
