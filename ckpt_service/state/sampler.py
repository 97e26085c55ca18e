"""A batch sampler whose place in the data does not depend on the number of ranks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError, MismatchError
from ckpt_service.format.envelope import pack
from ckpt_service.format.regions import Ints
from ckpt_service.options import whole_number
from ckpt_service.state import random_states

Batch = TypeVar("Batch")


class ElasticSampler:
    """A batch sampler that keeps its place in the data when the number of ranks changes.

    Give it to a DataLoader as `batch_sampler`, list it in the state, and iterate over `batches(loader)`. No rank ever
    gets an empty batch. If an epoch ends with fewer samples than there are ranks, they join a neighbouring batch.

    Args:
        size: The length of the dataset.
        batch_size: The global batch size. The ranks split each batch as evenly as they can.
        seed: The seed of the order in each epoch.
        shuffle: If false, the samples come in the dataset's own order.
        rank: This rank's number in data parallelism. By default it is that in the default process group.
        world_size: The number of data-parallel ranks. By default it is the size of the default process group.
    """

    def __init__(
        self,
        size: int,
        *,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise CheckpointError("give ElasticSampler both rank and world_size, or neither")
        if rank is None:
            if dist.is_initialized():
                rank = dist.get_rank()
                world_size = dist.get_world_size()
            else:
                rank = 0
                world_size = 1
        self._rank = whole_number("rank", rank, 0)
        self._world_size = whole_number("world_size", world_size, self._rank + 1)
        self._size = whole_number(f"size, on {world_size} ranks,", size, self._world_size)
        self._batch_size = whole_number(f"the global batch_size, on {world_size} ranks,", batch_size, self._world_size)
        self._seed = whole_number("seed", seed, 0)
        self._shuffle = bool(shuffle)
        self._position = 0
        self._restores = 0
        self._order: tuple[int, Ints] | None = None
        self._is_seeding = False

    @property
    def epoch(self) -> int:
        """The epoch that the next batch starts in."""
        return self._position // self._size

    def seeded(self, dataset: Any) -> Dataset[Any]:
        """Wrap a dataset so that what it draws for a sample depends only on the seed, the epoch and the index.

        Give the result to the DataLoader. Augmentation by Python's, NumPy's or torch's global generator on the CPU then
        resumes exactly, on any number of ranks and loader workers.
        """
        self._is_seeding = True
        return _Seeded(dataset)

    def batches(self, loader: Iterable[Batch], *, epochs: int | None = None) -> Iterator[Batch]:
        """Yield the loader's batches, until `epochs` are complete or else without end.

        A batch counts as used once it is yielded, however far the loader has prefetched. After a restore,
        the next batch is the one that followed the checkpoint.
        """
        while epochs is None or self.epoch < epochs:
            restores = self._restores
            ends = self._ends(self._position)
            # Starting a DataLoader draws its workers' seed. That must differ from epoch to epoch, and must
            # not come from the training's stream, since an unbroken run would not draw at this point.
            with random_states.preserved():
                torch.default_generator.manual_seed(xxh3_64_intdigest(pack((self._seed, self._position, self._rank))))
                iterator = iter(loader)
            for batch in iterator:
                end = next(ends, None)
                if end is None:
                    raise _foreign_loader("more")
                self._position = end
                yield batch
                if self._restores != restores:
                    break
            else:
                if next(ends, None) is not None:
                    raise _foreign_loader("fewer")

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's shares of the batches left in the epoch. It does not move the position."""
        return self._shares(self._position)

    def __len__(self) -> int:
        return sum(1 for _ in self._ends(self._position))

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "size": self._size, "seed": self._seed, "shuffle": self._shuffle}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] != self._size:
            raise MismatchError(f"the sampler was saved over {state['size']} samples, and here it has {self._size}")
        self._position = state["position"]
        self._seed = state["seed"]
        self._shuffle = state["shuffle"]
        self._restores += 1
        self._order = None

    def _ends(self, position: int) -> Iterator[int]:
        """Where each batch ends, from `position` to the end of its epoch."""
        last = (position // self._size + 1) * self._size
        if last - position < self._world_size:
            last += self._size
        while position < last:
            position += self._batch_size
            if last - position < self._world_size:
                position = last
            yield position

    def _shares(self, start: int) -> Iterator[list[int]]:
        for end in self._ends(start):
            yield [self._sample(at) for at in range(start + self._rank, end, self._world_size)]
            start = end

    def _sample(self, position: int) -> int:
        epoch, at = divmod(position, self._size)
        if self._shuffle:
            index = self._shuffled(epoch, at)
        else:
            index = at
        if self._is_seeding:
            index = _Index(index)
            index.seed = xxh3_64_intdigest(pack((self._seed, epoch, int(index))))
        return index

    def _shuffled(self, epoch: int, at: int) -> int:
        if self._order is None or self._order[0] != epoch:
            # RandomState, unlike Generator, promises the same permutation in every NumPy release.
            generator = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
            self._order = epoch, generator.permutation(self._size)
        return int(self._order[1][at])


class _Index(int):
    """It takes its seed along to the loader's worker."""

    seed: int


class _Seeded(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if not isinstance(index, _Index):
            return self.dataset[index]
        with random_states.seeded(index.seed):
            return self.dataset[int(index)]


def _foreign_loader(comparison: str) -> CheckpointError:
    return CheckpointError(
        f"the loader gave {comparison} batches than the sampler: build it as DataLoader(dataset, batch_sampler=sampler)"
    )
