"""Pins: `RUN/pins/CHECKPOINT` says that nothing may delete that checkpoint, and why.

A pin counts by being there, even if it cannot be read.
"""

from ckpt_service.errors import DamageError, MissingError
from ckpt_service.format.envelope import parsing, seal, unseal
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.stores import Folder, in_parallel

PINS = "pins"
_UNREADABLE = "(the reason cannot be read)"


def write(run: Run, attempt: Attempt, reason: str) -> None:
    _folder(run).put(attempt.name, seal({"reason": reason}, "a pin"))


def remove(run: Run, attempts: list[Attempt]) -> None:
    _folder(run).delete(attempt.name for attempt in attempts)


def attempts(run: Run) -> set[Attempt]:
    """Find those that have a pin."""
    return set(filter(None, map(Attempt.parse, _folder(run).names())))


def read(run: Run, attempt: Attempt) -> str:
    """Give a pin's reason. Raises DamageError if it is not sound, and MissingError if there is none."""

    def decode(data: bytes, path: str) -> str:
        body = unseal(data, path)
        with parsing(path):
            return str(body["reason"])

    return _folder(run).read(attempt.name, decode)


def reason_of(run: Run, attempt: Attempt) -> str | None:
    """Give the reason to show, or None if it has no pin."""
    try:
        return read(run, attempt)
    except MissingError:
        return None
    except DamageError:
        return _UNREADABLE


def reasons(run: Run) -> dict[Attempt, str | None]:
    pinned = sorted(attempts(run))
    return dict(zip(pinned, in_parallel(lambda attempt: reason_of(run, attempt), pinned), strict=True))


def _folder(run: Run) -> Folder:
    return run.folder / PINS
