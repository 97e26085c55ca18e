"""Runs at the start of each of the suite's hundreds of processes, most of which do little but import."""

import atexit
import gc

# By default, a sixth of an import of torch goes into looking for garbage, and so does most of an exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
