"""A reader's checkpoint: the one that it asked for, a newer one, or an error. Only a restore falls back."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from ckpt_service.errors import CheckpointError, DamageError, DivergedError, RemovedError, divergence
from ckpt_service.options import Step
from ckpt_service.source import Source
from ckpt_service.storage.run import holds
from ckpt_service.storage.run.averages import with_earlier
from ckpt_service.storage.run.choice import Candidate, from_source
from ckpt_service.storage.run.run import place_of
from ckpt_service.storage.run.standing import Standings, mark_damage
from ckpt_service.storage.run.verify import verify_and_mark
from ckpt_service.storage.stores import Folder, Location

log = logging.getLogger("ckpt_service")

T = TypeVar("T")

_TRIES = 5


def read_checkpoint(source: Source, step: Step, use: Callable[[Candidate], T]) -> T:
    """Call `use` while `reading`. If the checkpoint could not be held and was deleted meanwhile, choose again."""
    for _ in range(_TRIES - 1):
        with suppress(RemovedError), reading(source, step) as candidate:
            return use(candidate)
    with reading(source, step) as candidate:
        return use(candidate)


@contextmanager
def reading(source: Source, step: Step) -> Iterator[Candidate]:
    """Choose a checkpoint and hold it. The latest one must be good. Damage that shows meanwhile is marked."""
    location = Location.of(source.path, source.storage_options)
    for candidate in from_source(location, source, step):
        folder = candidate.location.open(is_known=True)
        with ExitStack() as stack:
            stack.enter_context(holds.held(folder))
            if not candidate.is_named and holds.is_too_late(folder):
                continue  # to the one that it has made way for
            try:
                _require_good(candidate, folder)
                candidate = with_earlier(candidate)
                for earlier in _earlier(candidate):
                    stack.enter_context(holds.held(earlier))
                yield candidate
                return
            except DamageError as error:
                raise _explained(error, candidate, folder) from None
    raise CheckpointError(f"there is no checkpoint at {location.url}")


def _earlier(candidate: Candidate) -> list[Folder]:
    return [location.open(is_known=True) for location in candidate.earlier]


def _require_good(candidate: Candidate, folder: Folder) -> None:
    info = candidate.standing()
    if info is None or info.is_good:
        return
    if candidate.is_named:
        if info.diverged:
            log.warning("%s", divergence(info.step, info.diverged))
    elif info.diverged:
        raise DivergedError(
            f"the latest checkpoint is not good: {divergence(info.step, info.diverged)}{_advice(folder)}. "
            f"To read the one that has diverged, give its path, {info.path}"
        )
    elif damage := verify_and_mark(folder):  # it may have been repaired
        raise DamageError(damage[0].problem)


def _explained(error: DamageError, candidate: Candidate, folder: Folder) -> CheckpointError:
    if gone := next(filter(holds.is_gone, [folder, *_earlier(candidate)]), None):
        return RemovedError(f"{gone.url} was deleted while it was being read: {error}")
    if any(mark_damage(earlier, error) for earlier in _earlier(candidate)):
        return DamageError(f"a checkpoint of the average is damaged, and the next average will pass over it: {error}")
    if mark_damage(folder, error) and not candidate.is_named and place_of(folder):
        return DamageError(f"the latest checkpoint is damaged: {error}{_advice(folder)}")
    return error


def _advice(folder: Folder) -> str:
    """Say which checkpoint to ask for in place of this one."""
    if (place := place_of(folder)) is None:
        return ""
    others = (info for attempt, info in Standings(place[0]).lineage() if attempt != place[1])
    if good := next((info for info in others if info.is_good), None):
        if good.step == place[1].step:
            return f". The last good one is {good.path}: give that path"
        return f". The last good one is step {good.step}: ask for it with step={good.step}, or --step {good.step}"
    return ". The run has no good one"
