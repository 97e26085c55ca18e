"""A rank's side of a save: when one is made, its states, and the thread that sees it through."""
