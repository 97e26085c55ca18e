"""A coordinator opens its run once, whichever calls ask for that and however they overlap."""

import asyncio

import pytest

from ckpt_service.errors import StorageError
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.messages.job import LineageState, RankInfo
from ckpt_service.storage.run import Run, Writer
from ckpt_service.storage.stores import Location
from tests.support.simulated import Simulated


@pytest.fixture
def starts(monkeypatch):
    """The epoch of each opening that has got as far as serving the job."""
    epochs, start = [], Commands.start
    monkeypatch.setattr(
        Commands, "start", lambda self, saves: (epochs.append(saves.lineage.claim.epoch), start(self, saves))
    )
    return epochs


@pytest.mark.parametrize("calls", ["enter persist", "persist enter", "persist persist"])
def test_a_replacement_opens_the_run_once_when_its_driver_and_its_ranks_call_together(calls, starts, tmp_path):
    writer = Writer.take_over(Run(Location.of(tmp_path).open()), None, False)
    lineage = LineageState(writer.claim, 0, 0, None)

    async def call_together():
        job = Simulated(tmp_path, 1)
        make = {
            "enter": lambda: job.coordinator.enter(job.callers[0], RankInfo("node", "keeper", lineage, None)),
            "persist": lambda: job.coordinator.persist(lineage),
        }
        await asyncio.gather(*(make[name]() for name in calls.split()))

    asyncio.run(call_together())
    assert starts == [writer.claim.epoch]


def test_an_opening_that_has_failed_is_tried_again(starts, tmp_path):
    run = tmp_path / "run"

    async def enter_twice():
        job = Simulated(run, 1)
        run.write_text("in the folder's way")
        with pytest.raises(StorageError):
            await job.open()
        assert starts == []
        run.unlink()
        await job.open()

    asyncio.run(enter_twice())
    assert starts == [1]
