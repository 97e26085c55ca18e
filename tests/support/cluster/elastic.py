"""A task that keeps count of its samples, and a TrainerGroup that trains it while a test does it harm."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from ckpt_service import ElasticSampler, connect
from tests.support import zoo
from tests.support.cluster.tasks import Task
from tests.support.waiting import until

SAMPLES, BATCH = 60, 6


class Marker:
    """Leaves a file while it is being restored, and waits there for as long as the test says."""

    def __init__(self, folder):
        self.folder = folder

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        while (self.folder / "hold-restore").exists():
            (self.folder / "restoring").touch()
            time.sleep(0.01)


class Tally(Task):
    """Each sample adds one to its own weight, through FSDP. The other model takes random steps."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def setup(self, ctx):
        state = super().setup(ctx)
        self.tally = fully_shard(torch.nn.Embedding(SAMPLES, 1, _weight=torch.zeros(SAMPLES, 1)), mesh=ctx.mesh)
        self.counter = torch.optim.SGD(self.tally.parameters(), lr=1, maximize=True)
        sampler = ElasticSampler(SAMPLES, batch_size=BATCH)
        self.batches = sampler.batches(DataLoader(range(SAMPLES), batch_sampler=sampler))
        (self.folder / f"pid-{ctx.rank}").write_text(str(os.getpid()))
        mine = {"tally": self.tally, "counter": self.counter, "sampler": sampler, "marker": Marker(self.folder)}
        if ctx.device.type == "cuda":
            mine["ballast"] = fully_shard(torch.nn.Linear(2048, 2048), mesh=ctx.mesh)  # so that a leak shows
        return state | mine | {"used": []}

    def step(self, ctx):
        batch, everyone = next(self.batches), [None] * ctx.world_size
        self.counter.zero_grad()
        (self.tally(batch.to(ctx.device)).sum() * ctx.world_size).backward()
        self.counter.step()
        self.job.train(int(torch.randint(1000, ())))
        dist.all_gather_object(everyone, batch.tolist())
        ctx.state["used"] += [sample for batch in everyone for sample in batch]
        ctx.state["steps"].append(ctx.step)
        if ctx.rank == 0:
            with open(self.folder / "taken", "a") as file:
                file.write(f"{ctx.step}\n")
        time.sleep(0.1)

    def allocated(self):
        return torch.cuda.memory_allocated() if self.device.type == "cuda" else 0


def check_samples(loaded, step):
    used = loaded["used"]
    assert loaded["steps"] == list(range(1, step + 1))
    assert len(used) == step * BATCH
    for start in range(0, len(used), SAMPLES):
        epoch = used[start : start + SAMPLES]
        assert len(set(epoch)) == len(epoch), f"a sample is used twice in epoch {start // SAMPLES}"
    assert loaded["tally"]["weight"].flatten().round().tolist() == [used.count(n) for n in range(SAMPLES)]


def pid_of(folder, rank):
    return int((Path(folder) / f"pid-{rank}").read_text())


def steps_taken(folder):
    """In order, with those that were taken again."""
    return list(map(int, (Path(folder) / "taken").read_text().split()))


class Training:
    def __init__(self, group, future):
        self.group, self._future = group, future

    def until(self, holds, timeout_s=180):
        """Wait for a status of which `holds` is true."""

        def status_is_reached():
            assert not self._future.done(), self._future.result()
            status = self.group.status()
            time.sleep(0.05)
            return holds(status) and status

        return until(status_is_reached, timeout_s)

    def settled(self, world_size=None, recoveries=0):
        """Wait until it runs on that many workers, after that many recoveries, and has taken new snapshots."""

        def runs(status):
            has_size = world_size in (None, status.world_size)
            return status.state == "running" and has_size and len(status.recoveries) >= recoveries

        seen = self.until(runs).snapshot_step or 0
        return self.until(lambda status: runs(status) and abs((status.snapshot_step or 0) - seen) >= 2)


@contextmanager
def training(group, url):
    """Train on another thread until the block ends. Then `.result` is what `train` returned."""
    is_failing = threading.Event()

    def give_up_if_failing(*_):
        assert not is_failing.is_set()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(group.train, 10**9, on_progress=give_up_if_failing)
        try:
            yield (live := Training(group, future))
            connect(url).stop()
            live.result = future.result()
        finally:
            is_failing.set()


def assert_same_as_unbroken(broken, group, step):
    """Takes the run back to its checkpoint of step 0."""
    group.restore(step=0)
    assert not group.train(step).recoveries
    zoo.assert_same(broken, group.call("whole")[0])
