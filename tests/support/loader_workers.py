"""Left to the garbage collector, each worker of a loader would stall some thread for 5 s, perhaps a keeper's."""

import gc
import multiprocessing
from contextlib import contextmanager

from torch.utils.data.dataloader import _BaseDataLoaderIter


@contextmanager
def ended():
    """End the workers that the block leaves behind."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        if set(multiprocessing.active_children()) - before:
            for item in gc.get_objects():
                if issubclass(type(item), _BaseDataLoaderIter) and hasattr(item, "_shutdown_workers"):
                    item._shutdown_workers()
