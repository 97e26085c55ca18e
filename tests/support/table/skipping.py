"""An operator takes a job of the table back to its oldest checkpoint, but not its data."""

import shutil
from contextlib import suppress

from ckpt_service import list_checkpoints
from tests.support import loader_workers
from tests.support.frameworks import Crash, asked
from tests.support.table import Life
from tests.support.zoo import assert_same


def check(job, folder, opened, has_stock_order):
    """A job that crashes at once, and again, ends as the live one does. The data goes on as in the stock run."""
    stock = _lived(job, Life(folder / "stock", is_stock=True))
    steps = sorted({batch[0] - 1 for batch in stock.batches})
    middle = len(steps) // 2
    for step in {steps[middle - 1], steps[middle], steps[-2]}:
        live = Life(folder / f"live-{step}", opened=opened)
        operator = live.watch = _Operator(live, step, folder / f"crashed-{step}")
        _lived(job, live)
        if operator.target is None:
            continue
        after = live.batches[operator.batches_before :]
        assert not after or after[0][0] == operator.target + 1
        pairs = zip(live.batches, stock.batches, strict=False)
        assert not has_stock_order or all(_samples(ours[1]) == _samples(theirs[1]) for ours, theirs in pairs)
        since = list_checkpoints(operator.copy / "run")[-1].created_at
        for last in (operator.target + 1, None):
            resumed = _latest_step(operator.copy / "run", since, operator.target)
            life = _lived(job, Life(operator.copy, breaks_after=last, opened=opened, seed_number=7))
            assert life.batches == [batch for batch in after if batch[0] > resumed][: len(life.batches)]
        assert life.batches[-1:] in ([], after[-1:])
        assert_same(life.weights, live.weights)
        assert life.ending == live.ending


class _Operator:
    """Asks for the restore during the step after `step`, and then leaves in `copy` what a crash would."""

    def __init__(self, life, step, copy):
        self._life = life
        self._step = step
        self.copy = copy
        self.target = None
        self.batches_before = None

    def __call__(self, step):
        life = self._life
        if self.target is None and step == self._step and (saved := list_checkpoints(life.url)):
            self.target = saved[0].step
            self._restores = life.opened[-1].watch._stretch
            asked(life.opened, lambda client: client.restore(step=self.target, skip_data=["data"]))()
        elif self.target and self.batches_before is None and life.opened[-1].watch._stretch != self._restores:
            self.batches_before = len(life.batches)
            shutil.copytree(life.url, self.copy / "run")


def _lived(job, life):
    with loader_workers.ended(), suppress(Crash):
        job(life)
    life.opened.clear()
    return life


def _latest_step(url, since, default):
    return max((info.step for info in list_checkpoints(url) if info.created_at > since), default=default)


def _samples(batch):
    """Random changes to a sample depend on when evaluations have drawn, so only its index counts."""
    if isinstance(batch, dict) and "index" in batch:
        return batch["index"]
    return batch
