"""The place of a loader that Accelerate may have prepared. Those read ahead, and may deal out one rank's batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply
from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.integrations.patching import replaced
from ckpt_service.integrations.places.bookmark import Bookmark, Pass, moved

# The state of a loader that has not been read yet.
UNREAD: dict[str, Any] = {"taken": 0, "bookmark": {"pass": None}}


@dataclass
class Reading:
    """A pass, as the training loop sees it."""

    taken: int = 0  # batches
    inner: Pass | None = None
    is_drained: bool = False
    # From its first batch. A loader that deals batches out fills its last with them.
    fillers: list[Tensor] | None = None


class Place:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        if hasattr(loader, "__dict__"):
            inner = vars(loader).get("base_dataloader", loader)
        else:
            inner = loader
        self._is_prepared = inner is not loader
        is_dispatched = isinstance(loader, DataLoaderDispatcher)
        self._is_dispatched = is_dispatched
        self._fetches_a_batch = 1
        if is_dispatched and not loader.split_batches:
            self._fetches_a_batch = PartialState().num_processes
        ahead = 0
        if self._is_prepared:
            ahead = self._fetches_a_batch
        self._bookmark = Bookmark(inner, ahead)
        self.resumed: dict[str, Any] | None = None  # the state that was loaded, until a pass has started

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass goes on from the middle."""
        return bool(self.resumed and self.resumed["taken"])

    def read(self, reading: Reading, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Yield the batches of a pass, which `iterate` starts for a prepared loader."""
        saved = self.resumed
        self.resumed = None
        reading.taken = saved["taken"] if saved else 0
        if not self._is_prepared:
            batches = iter(self._bookmark)
            reading.inner = self._bookmark.current
            for batch in batches:
                reading.taken += 1
                yield batch
            reading.is_drained = True
            return
        with ExitStack() as starting:
            starting.enter_context(replaced(self._bookmark.loader, __iter__=self._bookmark.__iter__))
            if saved and saved["taken"]:
                reading.fillers = saved.get("fillers")
                starting.enter_context(replaced(self.loader, rng_types=None))  # they were made alike at its start
            if self._is_dispatched and not self.loader._drop_last:
                starting.enter_context(_noting_fillers(self.loader, reading))
            for batch in iterate():
                starting.close()
                reading.inner = reading.inner or self._bookmark.current
                reading.taken += 1
                reading.is_drained = self.loader.end_of_dataloader
                yield batch
        reading.is_drained = True

    def state_dict(self, reading: Reading | None) -> dict[str, Any]:
        """Give the place in a pass, or with None the state for a new one."""
        if self.resumed:
            return self.resumed
        if reading is None or reading.inner is None:
            return {"taken": 0, "bookmark": self._bookmark.state_dict(None)}
        self._bookmark.current = reading.inner
        ahead = max(reading.inner.position - reading.taken * self._fetches_a_batch, 0)
        return {"taken": reading.taken, "fillers": reading.fillers, "bookmark": self._bookmark.state_dict(ahead)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.resumed = state
        self._bookmark.load_state_dict(state["bookmark"])

    def forget_pass(self) -> None:
        self.resumed = None
        self._bookmark.forget_pass()

    def moved(self, state: dict[str, Any], taken: int) -> dict[str, Any]:
        """Give a place in the same order as a saved one, after `taken` batches of the present size."""
        is_reader = not self._is_dispatched or PartialState().is_main_process
        position = 0
        if is_reader:
            position = taken * self._fetches_a_batch
        bookmark = moved(state["bookmark"], position)
        if bookmark.get("loader") and state["taken"] and not self._is_dispatched:  # or one rank reads for all
            bookmark["loader"] = rescaled(bookmark["loader"], taken, state["taken"])
        return {"taken": taken, "fillers": None, "bookmark": bookmark}


def _noting_fillers(loader: Any, reading: Reading) -> AbstractContextManager[None]:
    """They are the first slice that the loader takes in a pass."""
    take = loader.slice_fn

    def first_slice(*args: Any, **kwargs: Any) -> Any:
        loader.slice_fn = take
        fillers = take(*args, **kwargs)
        if reading.fillers is None:
            reading.fillers = []
            recursively_apply(reading.fillers.append, fillers)
        saved = iter(reading.fillers)
        return recursively_apply(lambda tensor: next(saved, tensor).to(tensor.device), fillers)

    return replaced(loader, slice_fn=first_slice)


def rescaled(state: Any, new: int, old: int) -> Any:
    """Scale the counts of batches in the state of a StatefulDataLoader."""
    if not isinstance(state, Mapping):
        return state
    if state.get("dataset_state") or state.get("fetcher_state"):
        raise CheckpointError("a dataset with a state of its own cannot be dealt to another number of ranks")
    counts = ("_num_yielded", "_sampler_iter_yielded", "_snapshot_step", "_steps_since_snapshot")
    scaled = {}
    for name, item in state.items():
        if name in counts:
            scaled[name] = item * new // old
        else:
            scaled[name] = rescaled(item, new, old)
    return scaled
