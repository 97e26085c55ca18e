"""Taking up a plain DataLoader's order in the middle of an epoch, without loading the batches before."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckpt_service.state import random_states


class Order:
    """Stands in for a loader's batch sampler, and notes the random states from which each pass draws its order."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._field = loader, "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._inner = vars(loader)[self._field]
        self.start: dict[str, Any] | None = None  # once the present pass has drawn
        self._resumed: tuple[dict[str, Any] | None, int] | None = None
        vars(loader)[self._field] = self  # DataLoader refuses a plain assignment

    @staticmethod
    def suits(loader: Any) -> bool:
        """Whether it is a DataLoader over indexes that has no state of its own."""
        is_plain = isinstance(loader, DataLoader) and not hasattr(loader, "state_dict")
        return is_plain and not isinstance(loader.dataset, IterableDataset)

    def remove(self) -> None:
        vars(self._loader)[self._field] = self._inner

    def resume(self, start: dict[str, Any] | None, batches: int) -> None:
        """Have the next pass draw as the one that had `start` did, and leave out its first `batches`."""
        self._resumed = start, batches and (batches - 1) % len(self) + 1  # a short loader may have been cycled

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        self.start = self._resumed[0] if self._resumed else None
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        (start, skipped), self._resumed = self._resumed or (None, 0), None
        generator = getattr(getattr(self._inner, "sampler", self._inner), "generator", None)
        own = generator if isinstance(generator, torch.Generator) else None
        if start is None:
            self.start = random_states.capture() | {"own": None if own is None else own.get_state()}
            yield from islice(self._inner, skipped, None)
            return
        with random_states.preserved():
            random_states.put_back(start)
            if own is not None and start["own"] is not None:
                own.set_state(start["own"])
            batches = islice(self._inner, skipped, None)
            first = list(islice(batches, 1))
        yield from first
        yield from batches
