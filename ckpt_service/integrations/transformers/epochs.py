"""Where a Trainer is in its data, and how many epochs and steps that leaves."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum, auto
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from ckpt_service.integrations.patching import replaced
from ckpt_service.integrations.places.prepared import UNREAD, Place, Reading

log = logging.getLogger("ckpt_service")


class Stage(StrEnum):
    NEW = auto()  # no step of the epoch has been taken
    OPEN = auto()
    DRAINED = auto()  # only the callbacks and the evaluation at its end are left
    INTERRUPTED = auto()  # training has stopped before its end, and those have had their turn


def stage_at(mark: dict[str, Any]) -> Stage:
    implied = Stage.OPEN if mark["samples"] else Stage.NEW
    return Stage(mark.get("stage", implied))


def epochs_begun(mark: dict[str, Any]) -> int:
    if stage_at(mark) is Stage.NEW:
        return mark["epoch"]
    return mark["epoch"] + 1


class Sizes(NamedTuple):
    ranks: int
    batch_samples: int  # of all ranks together
    step_batches: int
    epoch_batches: int  # for a loader with no length, Trainer's bound
    has_length: bool

    @property
    def epoch_steps(self) -> int:
        return self.steps_for(self.epoch_batches)

    def steps_for(self, batches: int) -> int:
        return math.ceil(batches / self.step_batches)


class Epochs:
    """Stands in for the training loader, and yields what is left of the present epoch."""

    def __init__(self, loader: Any, sizes: Sizes) -> None:
        self._loader = loader
        self._place = Place(loader)
        self.sizes = sizes
        self.number = 0
        self.stage = Stage.NEW
        self.reading = Reading()
        self._offset = 0  # samples that are left out before the batches are cut, after a change of their size
        self._shift = 0  # how many more steps the run has than if all of it had these sizes, and had skipped no data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._place.read(self.reading, self._loader.__iter__)

    def advance(self) -> None:
        self.number += 1
        self.stage = Stage.NEW
        self.reading = Reading()
        self._offset = 0

    def without_offset(self) -> AbstractContextManager[None]:
        if not self._offset:
            return nullcontext()
        batcher = _batch_sampler(self._loader)
        return replaced(batcher, sampler=_Rest(batcher.sampler, self._offset))

    @property
    def batches_left(self) -> int:
        """Ask `without_offset`."""
        if self.stage is Stage.DRAINED or self.reading.is_drained:
            return 0
        if not self.sizes.has_length:
            return self.sizes.epoch_batches  # those that a rollback has skipped must not count towards the bound
        if self._offset:
            batches = len(self._loader)
        else:
            batches = self.sizes.epoch_batches
        return max(batches - self.reading.taken, 0)

    @property
    def progress(self) -> float:
        """The epochs that are done, as Trainer's state has them. Ask `without_offset`."""
        left_out = 0
        if self._offset:
            left_out = self.sizes.epoch_batches - len(self._loader)
        return self.number + (left_out + self.reading.taken) / self.sizes.epoch_batches

    def plan(self, epochs: int, steps: int, is_by_steps: bool) -> tuple[int, int]:
        """Correct Trainer's totals for the steps that were taken with other sizes, and for those that were undone."""
        if not (self._shift and self.sizes.has_length):
            return epochs, steps
        if is_by_steps:
            return max(math.ceil((steps - self._shift) / self.sizes.epoch_steps), self.number + 1), steps
        return epochs, steps + self._shift

    @property
    def mark(self) -> dict[str, Any]:
        """How far it has come, in a few numbers."""
        samples = self._offset + self.reading.taken * self.sizes.batch_samples
        return {"epoch": self.number, "stage": self.stage.value, "samples": samples}

    def state_dict(self, step: int) -> dict[str, Any]:
        reading = None
        if self.stage in (Stage.OPEN, Stage.INTERRUPTED):
            reading = self.reading
        return self.mark | {
            "step": step,
            "sizes": list(self.sizes),
            "offset": self._offset,
            "shift": self._shift,
            "place": self._place.state_dict(reading),
        }

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        """Only "epoch" and "samples" must be there. After a rollback, `step` is not the one that it was saved at."""
        self.number = state["epoch"]
        self.stage = stage_at(state)
        self._offset = 0
        place = state.get("place", UNREAD)
        sizes = None
        if "sizes" in state:
            sizes = Sizes(*state["sizes"])
        if self.stage in (Stage.OPEN, Stage.INTERRUPTED):
            if sizes and (sizes.ranks, sizes.batch_samples) == (self.sizes.ranks, self.sizes.batch_samples):
                self._offset = state["offset"]
            else:
                place = self._place.moved(place, self._skip(state["samples"]))
        self._place.load_state_dict(place)
        self.reading = Reading(place["taken"])
        if sizes == self.sizes or not self.sizes.has_length:
            self._shift = state.get("shift", 0) + step - state.get("step", step)
            return
        with self.without_offset():
            steps_left = self.sizes.steps_for(self.batches_left)
        self._shift = step + steps_left - (self.number + 1) * self.sizes.epoch_steps

    def _skip(self, samples: int) -> int:
        """Get past samples that were used in batches of another size. Returns how many batches are to be skipped."""
        batches, odd = divmod(samples, self.sizes.batch_samples)
        if odd and _batch_sampler(self._loader):
            self._offset = samples
            return 0
        if odd:
            log.warning("the loader cannot skip single samples, so %d of this epoch are used again", odd)
        return batches


class _Rest:
    """A sampler without its first samples."""

    def __init__(self, sampler: Any, skipped: int) -> None:
        self.sampler = sampler
        self._skipped = skipped

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self._skipped, None)

    def __len__(self) -> int:
        return max(len(self.sampler) - self._skipped, 0)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


def _batch_sampler(loader: Any) -> Any:
    """Find the sampler that makes batches of single indexes, inside Accelerate's wrappers."""
    sampler = getattr(loader, "batch_sampler", None)
    while sampler is not None and type(sampler) is not BatchSampler:
        sampler = getattr(sampler, "batch_sampler", None)
    if sampler is not None and hasattr(sampler.sampler, "__len__"):
        return sampler
    return None
