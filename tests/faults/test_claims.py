"""Two jobs that start at once, on a store whose create looks and then writes."""

import itertools
import uuid
from contextlib import suppress

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ckpt_service import list_checkpoints, load
from ckpt_service.errors import SupersededError
from ckpt_service.storage.run import Run, Writer, bids
from ckpt_service.storage.stores import Folder
from ckpt_service.storage.stores.generic import GenericStore
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.support.clock import Sleepless


class Looking(MemoryFileSystem):
    """Creates as fsspec does by default, and calls `before_write` after it has looked."""

    cachable = False

    def __init__(self, before_write):
        super().__init__()
        self._before_write = before_write

    def pipe_file(self, path, value, mode="overwrite"):
        if mode == "create" and self.exists(path):
            raise FileExistsError(path)
        self._before_write(path)
        super().pipe_file(path, value)


def run_with(location, before_write):
    return Run(Folder(GenericStore(Looking(before_write), str), location.open().path, location.url))


def new_location():
    return Location.of(f"memory://{uuid.uuid4().hex}")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(bids, "time", Sleepless())


@pytest.mark.parametrize("is_new", [True, False])
def test_a_job_that_starts_and_saves_before_any_write_of_another_never_shares_its_epoch(is_new):
    for point in itertools.count():
        location = new_location()
        if not is_new:
            Writer.take_over(Run(location.open()))
        writes = itertools.count()
        epochs = []

        def start_a_rival(_, location=location, writes=writes, epochs=epochs, point=point):
            if next(writes) == point:
                with Job(location) as rival:
                    rival.open().save(1)
                    epochs.append(rival.epoch)

        with suppress(SupersededError):
            epochs.append(Writer.take_over(run_with(location, start_a_rival)).claim.epoch)
        if next(writes) <= point:
            break
        assert len(set(epochs)) == len(epochs)
        assert [info.step for info in list_checkpoints(location.url)] == [1]
        check_loaded(load(location.url), 1)
    assert point


def test_a_job_that_was_killed_at_its_claim_holds_nobody_up_and_leaves_nothing():
    def die(path):
        if path.endswith("/000001"):
            raise SystemExit

    location = new_location()
    with pytest.raises(SystemExit):
        Writer.take_over(run_with(location, die))
    with Job(location) as job:
        job.open().save(1)
    assert Run(location.open()).epochs.names() == [f"{job.epoch:06d}", "probe"]
