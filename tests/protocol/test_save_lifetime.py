"""A save refers to the live tensors, so it must not wait for the garbage collector once it is forgotten."""

import gc
import weakref

import torch

from tests.support.local import Checkpointer
from tests.support.waiting import until


def test_a_save_that_the_rank_has_forgotten_is_freed_at_once(request, tmp_path):
    gc.disable()
    request.addfinalizer(gc.enable)
    with Checkpointer(tmp_path, {"weights": torch.ones(3)}) as ckpt:
        first = weakref.ref(ckpt.save(1)._job)
        for step in range(2, 10):
            ckpt.save(step).wait()
        until(lambda: first() is None)
