"""Taking up a loader where it was, with the batches that an unbroken run would get."""
