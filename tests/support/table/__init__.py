"""Ordinary jobs under each framework, and the comparison of a broken run with the stock framework's unbroken one.

A job is a function of a `Life`, which is what one process would do. It trains for two epochs of about four steps.
"""

import math
import random
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch

from ckpt_service import list_checkpoints
from ckpt_service.rank.rank import Rank
from tests.support import loader_workers
from tests.support.frameworks import Crash
from tests.support.zoo import assert_same


@dataclass
class Life:
    folder: object
    is_stock: bool = False
    breaks_after: int | None = None
    device: str = "cpu"
    ranks: int = 1
    seed_number: int = 0
    opened: list = field(default_factory=list)  # the ranks that plug-ins have opened
    watch: object = None  # is called with the count of steps, before each
    batches: list = field(default_factory=list)  # each with its step, its samples, their values and the learning rates
    weights: dict = field(default_factory=dict)
    ending: dict = field(default_factory=dict)  # the last step and whatever else must be the same

    @property
    def url(self):
        return str(self.folder / "run")

    def seed(self):
        """A life that resumes starts from other weights and other random states."""
        seed = self.seed_number
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def reach(self, step):
        """Call before each step and at the end, with the count of steps that are done."""
        if self.opened and not self.is_stock:
            self.opened[-1].saver.settle()  # so that no save is deferred
        if self.watch:
            self.watch(step)
        if self.breaks_after is not None and step >= self.breaks_after:
            raise Crash

    def note(self, step, batch, optimizers):
        rates = [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        self.batches.append([step + 1, _plain(batch), rates])


def _plain(batch):
    if hasattr(batch, "items"):
        return {name: _plain(item) for name, item in batch.items()}
    if isinstance(batch, list | tuple):
        return [_plain(item) for item in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


@contextmanager
def noting_ranks():
    """Collect the ranks that plug-ins open."""
    ranks, join = [], Rank.join
    with mock.patch.object(Rank, "join", lambda *args: ranks.append(join(*args)) or ranks[-1]):
        yield ranks


def after_every_step(patterns):
    return patterns[-1:]


def check(job, folder, opened, choose=list, **where):
    """Break a job once after each step, twice at one step, and after every step in a row, or in the ways chosen."""
    stock = Life(folder / "stock", is_stock=True, **where)
    with loader_workers.ended():
        job(stock)
    steps = sorted({batch[0] - 1 for batch in stock.batches if batch[0] > 1} | {stock.ending["step"]})
    patterns = [*((step,) for step in steps), (steps[len(steps) // 2],) * 2, tuple(steps)]
    for number, pattern in enumerate(choose(patterns)):
        lives = [Life(folder / str(number), breaks_after=step, opened=opened, **where) for step in (*pattern, None)]
        resumed = [_live(job, life, stock, pattern) for life in lives]
        assert resumed[-1] or pattern[-1] < steps[-1], "it has saved nothing"
        assert_same(lives[-1].weights, stock.weights)
        assert lives[-1].ending == stock.ending, f"broken after {pattern}"


def _live(job, life, stock, pattern):
    """It must have just the batches from the latest checkpoint to its break. Returns the step of that checkpoint."""
    saved = list_checkpoints(life.url)
    resumed = saved[-1].step if saved else 0
    life.seed_number = 7 if saved else 0
    with loader_workers.ended(), nullcontext() if life.breaks_after is None else pytest.raises(Crash):
        job(life)
    life.opened.clear()
    if life.ranks > 1:
        torch.distributed.barrier()
    last = math.inf if life.breaks_after is None else life.breaks_after
    expected = [batch for batch in stock.batches if resumed < batch[0] <= last]
    assert life.batches == expected, f"broken after {pattern}, and resumed from step {resumed}"
    return resumed
