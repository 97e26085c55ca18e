"""Data of the kinds that people train on. A sample is its index and four values."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

SAMPLES = 15
_VALUES = torch.randn(200, 4, generator=torch.Generator().manual_seed(5))


def sample(index):
    return {"index": index, "x": _VALUES[index].clone()}


def network(norm=False):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))


def loss_of(network, x):
    return (network(x)[:, 0] - x.sum(1)).square().mean()


class Rows(Dataset):
    def __init__(self, count=SAMPLES, first=0):
        self.count = count
        self.first = first

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(self.first + range(self.count)[index])


class Augmented(Rows):
    """Draws from each of the global generators."""

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + torch.rand(4) + random.random() + np.random.rand()}


class Jittered(Rows):
    """Draws from a generator of its own."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(3)

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + self.rng.random()}


class Stream(IterableDataset):
    """Has no length. With `draw`, it shuffles through a buffer."""

    def __init__(self, draw=None, count=SAMPLES):
        self.draw = draw
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        waiting = []
        for index in range(worker.id, self.count, worker.num_workers) if worker else range(self.count):
            waiting.append(index)
            if len(waiting) == 5:
                yield sample(waiting.pop(self.draw(5) if self.draw else 0))
        yield from map(sample, waiting)


class SizedStream(Stream):
    def __len__(self):
        return self.count


class CountingStream(IterableDataset):
    """Counts its own epochs, and starts each at another sample."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        yield from map(sample, range(self.passes, self.passes + SAMPLES))


class StatefulStream(IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < SAMPLES:
            self.at += 1
            yield sample(self.at)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Shuffler(Sampler):
    """Draws its order as soon as it is started."""

    def __init__(self, rows):
        self.count = len(rows)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(np.random.permutation(self.count).tolist())


def by_python(count):
    return random.randrange(count)


def by_torch(count):
    return int(torch.randint(count, ()))
