"""Datasets, and loops over their shards that note each row."""

import itertools
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from ray.train import DataConfig, DatasetCheckpointConfig

from ckpt_service.actors.data.dealer import start_dealer
from ckpt_service.actors.data.shard import DatasetShard
from ckpt_service.protocol.messages.job import Caller

ROWS = 101
GENERATIONS = itertools.count()


def by_id(column="id", **options):
    return DataConfig(dataset_checkpoint_configs={"train": DatasetCheckpointConfig(column, **options)})


def shuffled():
    """Its blocks come in another order at each execution."""
    doubled = ray.data.range(ROWS, override_num_blocks=7).map_batches(lambda rows: {**rows, "x": 2.0 * rows["id"]})
    return doubled.randomize_block_order(seed=ray.data.RandomSeedConfig(use_timestamp_as_default=True))


@contextmanager
def dealt(dataset, config=None):
    desk = start_dealer("train", dataset, config or by_id())
    try:
        yield desk
    finally:
        ray.kill(desk.dealer)


def shards_of(desk, size):
    generation = next(GENERATIONS)
    return [DatasetShard(desk, Caller(generation, rank, size), Future()) for rank in range(size)]


def on_each(shards, function):
    with ThreadPoolExecutor(len(shards)) as threads:
        return list(threads.map(function, shards))


def resized(desk, shards, size):
    """Give new shards the old ones' places, as a restore does."""
    states = [shard.state_dict() for shard in shards]
    new = shards_of(desk, size)
    for rank, shard in enumerate(new):
        shard.load_state_dict(shard.inherit(states[rank::size] or states[:1], rank >= len(states)))
    return new


class Counting:
    """Its state has how often it has trained on each row. Each step makes a collective, as training does."""

    def __init__(self, shard):
        self.shard = shard
        self.times = torch.zeros(ROWS, dtype=torch.int64)
        self.state = {"data": shard, "times": self.times, "epochs_ended": 0}

    def train_on(self, batch):
        assert batch["x"].equal(2.0 * batch["id"].double())
        counts = torch.bincount(batch["id"], minlength=ROWS)
        dist.all_reduce(counts)
        self.times += counts.cpu()
        return counts

    def train(self, ckpt, step, epochs, after_step=lambda step: step):
        while self.shard.epoch < epochs:
            for batch in self.shard.iter_torch_batches(batch_size=5, prefetch_batches=3, local_shuffle_buffer_size=9):
                self.train_on(batch)
                step = after_step(ckpt.step(step + 1))
            self.state["epochs_ended"] += 1
        return step


class Task:
    """Rank 1 dies once at each step of `deaths`, before it takes its batch."""

    def __init__(self, folder, deaths):
        self.folder = Path(folder)
        self.deaths = deaths

    def setup(self, ctx):
        self.job = Counting(ctx.dataset_shard("train"))
        self.batches = self.endless(ctx)
        return self.job.state

    def endless(self, ctx):
        while True:
            yield from self.job.shard.iter_torch_batches(batch_size=5, device=ctx.device)

    def step(self, ctx):
        if ctx.rank == 1 and ctx.step in self.deaths and not (mark := self.folder / str(ctx.step)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        batch = next(self.batches)
        assert batch["x"].device == ctx.device
        self.job.train_on(batch)

    def seen(self):
        return self.job.shard.epoch, self.job.times.tolist()

    def total_of(self, dataset):
        return sum(row["id"] for row in dataset.iter_rows())
