"""A status that is asked for after a call has returned shows what that call did."""

import functools
import logging
from pathlib import Path

import pytest

from ckpt_service import TrainerGroup, connect
from ckpt_service.protocol import names
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.messages.job import RankProgress
from ckpt_service.protocol.patience import Patience
from ckpt_service.protocol.settings import Settings
from tests.support.cluster.nodes import actor_named, crash
from tests.support.cluster.tasks import Task
from tests.support.stores.gated import Gate
from tests.support.waiting import until


class Dawdles(Task):
    """Rank 0 logs a remote restore after it has answered. It stays there for as long as the test says."""

    def __init__(self, folder):
        super().__init__()
        self.dawdle = Path(folder) / "dawdle"

    def setup(self, ctx):
        logging.getLogger("ckpt_service").addFilter(lambda _: until(lambda: not self.dawdle.exists()))
        return super().setup(ctx)


@pytest.mark.slow
def test_driver_and_operator_see_the_step_and_the_latest_that_each_call_left(nothing_left, tmp_path):
    def seen():
        return {(status.step, status.latest.step) for status in (group.status(), client.status())}

    gate, task = Gate(tmp_path), functools.partial(Dawdles, tmp_path)
    with TrainerGroup(task, gate.url, workers=2, storage_options=gate.options, use_gpu=False) as group:
        client = connect(gate.url)
        for step in (1, 2, 3):
            group.train(step)
            assert seen() == {(step, step)}
        gate.slow_down()
        group.restore(step=2)
        assert seen() == {(2, 2)}
        (tmp_path / "dawdle").touch()
        try:
            client.restore(step=1)
            assert seen() == {(1, 1)}
        finally:
            (tmp_path / "dawdle").unlink()
        assert group.call("facts")[0][1] == [1]

        crash(actor_named(names.coordinator_prefix(gate.url)))
        assert group.status().step == 1


def test_progress_that_was_overtaken_changes_nothing(tmp_path):
    generation = Generation(0, 2, Patience(Settings.of(tmp_path)))
    before, after = RankProgress(serial=1, step=16, lost_s=0), RankProgress(serial=2, step=14, lost_s=0)
    for rank, progress in [(0, after), (0, before), (1, before), (1, after)]:
        generation.on_progress(rank, progress)
    assert generation.progress == {0: after, 1: after}
