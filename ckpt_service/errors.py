"""The errors that we raise. Each holds only its message, so it survives pickling."""

import errno
from collections.abc import Iterable

_REMEDIES: dict[int | None, str] = {
    errno.EMFILE: "raise the limit with `ulimit -n`",
    errno.ENOSPC: "free some, or keep fewer checkpoints with Keep or `ckpt-service prune`",
}


class CheckpointError(Exception):
    """Base of every error that ckpt-service raises."""


class StorageError(CheckpointError):
    """Storage refused a request or did not answer. Says nothing about what it holds."""


class VanishedError(StorageError):
    """Storage answered a write, and its folder or its temporary file is not there."""


class DamageError(CheckpointError):
    """Stored bytes are missing, malformed or fail their checksum."""


class MissingError(DamageError):
    """Storage answered, and the object is not there."""


class RemovedError(CheckpointError):
    """A checkpoint was deleted while it was being read."""


class DivergedError(CheckpointError):
    """Tensors hold NaN or an infinity that held none in the last good checkpoint."""


class UnshardableError(CheckpointError):
    """Only a local save can hold the state."""


class MismatchError(CheckpointError):
    """A sound checkpoint does not fit the state that it should be restored into."""


class SupersededError(CheckpointError):
    """Another job has become the run's writer."""


class ServiceError(CheckpointError):
    """The coordinator or a keeper died or did not answer. It is replaced, so the same call may work again."""


class GoneError(ServiceError):
    """The service has died, or cannot be reached."""


class SilenceError(ServiceError):
    """The service did not answer in time, and may yet act."""


class NoJobError(CheckpointError):
    """No live job of the run can be reached from this process."""


class SpoiledError(CheckpointError):
    """Tensors were written to while a save was copying them, so it would not have held one step's state."""


class BudgetError(CheckpointError):
    """What was asked for does not fit in the memory that was allowed."""


def as_checkpoint_error(error: BaseException) -> CheckpointError:
    """Return a copy of `error` that can be sent to other ranks and holds on to no stack frame."""
    if isinstance(error, CheckpointError):
        return type(error)(str(error))
    return CheckpointError(f"{type(error).__name__}: {error}")


def outside_cause(error: BaseException | None) -> BaseException | None:
    """Give what to raise the ranks' common error from, so that an error in the user's code keeps its traceback."""
    if isinstance(error, CheckpointError):
        return error.__cause__
    return error


def is_failure(error: BaseException | None) -> bool:
    """Whether a program that ends with `error` has failed. `sys.exit(0)` is a way to end well."""
    return error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))


def explain(error: OSError) -> str:
    """The system's words, and what to do about a resource that has run out."""
    text = f"{error.strerror or error}"
    if error.errno in _REMEDIES:
        text += f" ({_REMEDIES[error.errno]})"
    return text


def abbreviate(items: Iterable[object], limit: int = 8) -> str:
    """List the first few `items` for a message."""
    texts = [str(item) for item in items]
    shown = ", ".join(texts[:limit])
    if len(texts) <= limit:
        return shown
    return f"{shown} and {len(texts) - limit} more"


def divergence(step: int, tensors: Iterable[str]) -> str:
    """Say that a step has diverged, by the first of its `tensors` that have."""
    return f"step {step} has diverged, with NaN or an infinity in {', '.join(tensors)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Write "rank 1" or "ranks 1, 2"."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    return f"ranks {abbreviate(ordered)}"


def name_ranks_on(ranks: Iterable[int], hosts: Iterable[str]) -> str:
    """Write "rank 1 on node-3". Hosts with no name are left out."""
    if named := sorted(set(filter(None, hosts))):
        return f"{name_ranks(ranks)} on {abbreviate(named, 3)}"
    return name_ranks(ranks)
