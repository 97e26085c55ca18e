"""What the tests on real Ray run, and how they harm it."""
