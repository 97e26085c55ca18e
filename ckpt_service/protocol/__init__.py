"""What the coordinator and the keepers do, as plain classes. Imports neither torch nor Ray."""
