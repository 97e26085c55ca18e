"""Real process groups, which are kept warm between tests."""
