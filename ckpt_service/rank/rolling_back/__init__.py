"""A rank's part in going back by itself: noticing a spike or a save that has diverged."""
