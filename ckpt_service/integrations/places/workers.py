"""The random states of a DataLoader's workers. Each sends its own with every batch.

This touches torch's private iterator.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ckpt_service.integrations.patching import replaced
from ckpt_service.integrations.places.generators import Generators, parts_of
from ckpt_service.state.values import codec

_LABEL = "the random states of a loader's worker"


class Origin(NamedTuple):
    """What workers start from, in order to go on as others would have."""

    states: dict[int, bytes]  # by worker
    seeded_from: torch.Tensor | None = None  # the generator's state, if their seed was drawn before this pass


class Sent(NamedTuple):
    batch: Any
    worker: int
    states: bytes


class InWorker:
    """Stands in for the loader's `worker_init_fn` and `collate_fn`."""

    def __init__(self, loader: DataLoader[Any], states: dict[int, bytes]) -> None:
        self._init = loader.worker_init_fn
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._states = states

    def init(self, worker: int) -> None:
        info = get_worker_info()
        assert info
        self._worker = worker
        self._generators = Generators(parts_of(info.dataset, self._collate))
        if self._init:
            self._init(worker)
        if worker in self._states:
            states = codec.decode(self._states[worker], _LABEL, cpu=True)
            self._generators.load_own(states)
            self._generators.put_back(states)

    def collate(self, samples: Any) -> Sent:
        batch = self._collate(samples)
        states = self._generators.worth_saving(self._generators.capture())
        return Sent(batch, self._worker, codec.encode(states, (_LABEL,)))


class _Receiving(_MultiProcessingDataLoaderIter):
    """Gives plain batches to whoever iterates, also once the job has closed."""

    states: dict[int, bytes]

    def _next_data(self) -> Any:
        sent = super()._next_data()
        self.states = self.states | {sent.worker: sent.states}
        return sent.batch


@dataclass
class _Skipping:
    sampler: Any
    skipped: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.skipped, None)


class Workers:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._origin = Origin({})  # of the next that are started
        self._seeded_from = torch.get_rng_state()  # stands for that of workers that are running already

    @property
    def count(self) -> int:
        return self._loader.num_workers

    def origin(self) -> Origin:
        """Give that of the next pass. This ends the present one."""
        running = self._loader._iterator
        if running is None:
            return self._origin
        # Persistent workers go through the batches that were ordered and never taken.
        running._sampler_iter = iter(())
        for _ in running:
            pass
        return Origin(states_after(running), self._seeded_from)

    def restart_from(self, origin: Origin) -> None:
        self._loader._iterator = None
        self._origin = origin

    def start(self, skipped: int = 0) -> Iterator[Any]:
        """Start a pass, without its first batches. They must be a multiple of the number of workers."""
        loader = self._loader
        if loader._iterator is not None:
            return iter(loader)
        origin = self._origin
        self._origin = Origin({})
        in_worker = InWorker(loader, origin.states)
        stand_ins: dict[str, Any] = {"worker_init_fn": in_worker.init, "collate_fn": in_worker.collate}
        if origin.seeded_from is not None:
            stand_ins["generator"] = torch.Generator().set_state(origin.seeded_from)
        if skipped:
            field = "batch_sampler"
            if loader.batch_sampler is None:
                field = "sampler"
            stand_ins[field] = _Skipping(loader._index_sampler, skipped)
        with replaced(loader, **stand_ins):
            self._seeded_from = (loader.generator or torch.default_generator).get_state()
            iterator: Any = iter(loader)
        iterator._index_sampler = loader._index_sampler
        iterator.__class__ = _Receiving
        iterator.states = origin.states
        return iterator


def states_after(iterator: Iterator[Any]) -> dict[int, bytes]:
    """Give the workers' states after the batches that were taken from an iterator."""
    if not isinstance(iterator, _Receiving):
        return {}
    return iterator.states
