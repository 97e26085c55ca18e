"""Damage as disks, networks and people do it: a file flipped, cut, lengthened, deleted or swapped with another."""

import random
from contextlib import suppress
from pathlib import Path

from ckpt_service import CheckpointError, list_checkpoints, load
from ckpt_service.format.manifest import Kind
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.run.verify import verify, verify_run
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded


def flip(checkpoint):
    """Invert the middle byte of a checkpoint's largest data file, which is returned. Doing it again repairs it."""
    file = max(sorted(Path(checkpoint).glob("*.data")), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)
    return file


def flipped(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def zeroed(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes(len(data[at : at + 4096])) + data[at + 4096 :]


def cut(data, rng):
    return data[: rng.choice([0, rng.randrange(len(data)), len(data) - 1])]


def lengthened(data, rng):
    return data + rng.randbytes(rng.randrange(1, 9))


HARMS = [flipped, flipped, zeroed, cut, lengthened]


class DamagedRun:
    """Two jobs have saved steps 1 to 4, and the second has then gone back to step 3.

    If they are `incremental`, steps 2 to 4 have step 1 for their base.
    """

    def __init__(self, folder, incremental=False):
        self.folder = Path(folder)
        with Job(Location.of(folder), incremental=incremental) as job:
            job.open().save(1, Kind.LOCAL if incremental else Kind.SHARDED)
            job.save(2, Kind.LOCAL)
        with Job(Location.of(folder), incremental=incremental) as job:
            job.open().restore()
            job.save(3)
            job.save(4, Kind.LOCAL)
            job.restore(3)
        # No restore reads the probe or the jobs' records.
        self.files = {
            file: file.read_bytes()
            for file in sorted(self.folder.rglob("*"))
            if file.is_file() and file.name != "probe" and file.parent.name != "records"
        }
        self.checkpoints = sorted((self.folder / "checkpoints").iterdir())
        self.is_incremental = incremental
        assert [info.base for info in list_checkpoints(folder)[1:]] == [
            str(self.checkpoints[0]) if incremental else None
        ] * 3
        assert self.found() == ""

    def found(self):
        """What the verify command would print."""
        run = Run(Location.of(self.folder).open())
        folders = [run.folder_of(attempt) for attempt in run.attempts() if run.is_committed(attempt)]
        return " ".join(
            item.problem for items in (verify_run(run, 0), *(verify(one, True) for one in folders)) for item in items
        )

    def try_seed(self, seed):
        rng = random.Random(seed)
        file, changes = rng.choice(list(self.files)), {}
        while all(self.files[name] == data for name, data in changes.items()):
            alike = [other for other in self.files if other.suffix == file.suffix and len(other.name) == len(file.name)]
            other, harm = (
                rng.choice(rng.choice([alike, list(self.files)])),
                rng.choice([*HARMS, "swap", "swap", "delete"]),
            )
            if harm == "swap":
                changes = {file: self.files[other], other: self.files[file]}
            else:
                changes = {file: None if harm == "delete" else harm(self.files[file], rng)}
        try:
            for name, data in changes.items():
                name.unlink() if data is None else name.write_bytes(data)
            self.check(changes)
        finally:
            for name in changes:
                name.write_bytes(self.files[name])
            for mark in self.folder.glob("marks/*"):
                mark.unlink()

    def check(self, changed):
        said = self.found()
        # A save that has no manifest is unfinished, unless another names it as its base.
        is_unfinished = all(file.name == "manifest" and not file.exists() for file in changed)
        assert is_unfinished or any(str(file) in said for file in changed), f"verify missed {list(changed)}: {said}"
        harmed = {
            step for step, folder in enumerate(self.checkpoints, 1) if any(folder in file.parents for file in changed)
        }
        if self.is_incremental and 1 in harmed:
            harmed = {1, 2, 3, 4}
        for step in harmed:
            with suppress(CheckpointError):
                check_loaded(load(self.checkpoints[step - 1]), step)
        latest = 3 if (self.checkpoints[2] / "manifest").exists() else 2
        try:
            loaded = load(self.folder)
        except CheckpointError as error:
            heads = sum(file.parent.name == "heads" for file in changed)
            assert heads == 2 or (latest in harmed and "latest checkpoint is damaged" in str(error)), error
        else:
            assert loaded["step"] == latest
            check_loaded(loaded, latest)
