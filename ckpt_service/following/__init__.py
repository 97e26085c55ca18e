"""Following a run from another process, as an evaluator or an inference engine does."""
