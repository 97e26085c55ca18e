"""Heads: "from here the run goes on from X".

Nothing else says that a rollback took place, and no checksum chain leads to a head. So each is stored twice.
"""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError, DamageError, StorageError
from ckpt_service.format import Attempt, Position
from ckpt_service.format.envelope import MAX_RECORD_BYTES, natural, parsing, seal, unseal
from ckpt_service.source import Source
from ckpt_service.storage.stores import Folder

_NAME = re.compile(r"([0-9]{6,18})-([0-9]{6,18})(\.copy)?")
# What a head keeps of a Source. Never trust_pickle: reading a run must not be able to run code.
_RECORDED = ("only", "strict", "start_step", "keys", "rename", "param_names", "average", "resize", "hyperparameters")
MAX_SKIPPED_BYTES = 256 << 20
MAX_HEAD_BYTES = MAX_SKIPPED_BYTES + MAX_RECORD_BYTES
# A run is past some trouble once it has a good state this many steps after it.
PAST_STEPS = 10

Target = Position | Source


@dataclass(frozen=True, repr=False)
class RecordedAverage(Source):
    """An average that a run has gone on from, with the `steps` that it took in. Those may have been deleted since."""

    steps: tuple[int, ...] = ()


class Skip(NamedTuple):
    """State keys that a restore does not take back, and where it takes them from instead.

    That `place` is a checkpoint, or the position of a head that has their values. With None, they stay as they are.
    """

    keys: tuple[str, ...]
    place: Attempt | Position | None = None


class Try(NamedTuple):
    """A rollback that a job has made by itself, for trouble that it found at `step`."""

    step: int
    restored_step: int
    cause: str


class Head(NamedTuple):
    target: Target
    skip: Skip | None = None
    values: tuple[bytes, ...] = ()  # of the skipped keys, by rank, if this is their place
    tries: tuple[Try, ...] = ()  # for trouble that the run is not yet past
    is_chosen: bool = False  # a person or a rollback has picked the target as sound, so no later spike rules it out


def require_room(skipped_bytes: int) -> None:
    if skipped_bytes > MAX_SKIPPED_BYTES:
        raise CheckpointError(
            f"the values of skip_data take {skipped_bytes >> 20} MiB on all ranks together, and the limit is "
            f"{MAX_SKIPPED_BYTES >> 20} MiB. List only what holds the place in the data"
        )


def unsettled_tries(tries: tuple[Try, ...], good_step: int) -> tuple[Try, ...]:
    """Give the `tries` that still count in a run which has a good state at `good_step`. That is all or none."""
    if any(good_step < earlier.step + PAST_STEPS for earlier in tries):
        return tries
    return ()


class Heads:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._read: dict[Position, Head] = {}  # they never change

    def positions(self) -> list[Position]:
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        found = {match[0].partition(".")[0]: Position(int(match[1]), int(match[2])) for match in matches}
        return sorted(position for name, position in found.items() if name == position.name)

    def write(self, position: Position, head: Head) -> None:
        data = _encode(position, head)
        first, copy = _names(position)
        if not self._folder.create(first, data):
            raise StorageError(f"{self._folder.url_of(first)} already exists")
        self._folder.put(copy, data)  # a pruning may have mended it already

    def read(self, position: Position) -> Head:
        if position not in self._read:
            first, copy = _names(position)
            try:
                self._read[position] = self._read_one(position, first)
            except DamageError as error:
                try:
                    self._read[position] = self._read_one(position, copy)
                except DamageError:
                    raise DamageError(f"{error}, and so is its copy. Restore from a checkpoint's path") from None
        return self._read[position]

    def last(self) -> Head:
        """Give the newest, for what it says of rollbacks. In place of a missing one, it is one that says nothing."""
        with suppress(DamageError):
            for position in self.positions()[-1:]:
                return self.read(position)
        return Head(Position(0, 0))

    def remove(self, position: Position) -> None:
        self._folder.delete(_names(position))
        self._read.pop(position, None)

    def damaged(self) -> Iterator[tuple[Position, str, DamageError]]:
        """Each copy that is unsound or missing, with its name."""
        for position in self.positions():
            for name in _names(position):
                try:
                    self._read_one(position, name)
                except DamageError as error:
                    yield position, name, error

    def mend(self) -> None:
        """Replace each such copy with the other."""
        for position, name, _ in list(self.damaged()):
            with suppress(DamageError):
                self._folder.put(name, _encode(position, self.read(position)))

    def _read_one(self, position: Position, name: str) -> Head:
        return self._folder.read(name, functools.partial(_decode, position), MAX_HEAD_BYTES)


def _names(position: Position) -> tuple[str, str]:
    return position.name, f"{position.name}.copy"


def _encode(position: Position, head: Head) -> bytes:
    body = {"position": position, **_encode_target(head.target), "tries": head.tries, "chosen": head.is_chosen}
    if head.skip:
        body["skip"] = _encode_skip(head.skip, head.values)
    return seal(body, "a head, with its source's options,", MAX_HEAD_BYTES)


def _encode_target(target: Target) -> dict[str, Any]:
    if isinstance(target, Position):
        return {"checkpoint": target}
    options = {name: getattr(target, name) for name in _RECORDED}
    options["rename"] = callable(target.rename) or target.rename
    if isinstance(target, RecordedAverage):
        options["steps"] = target.steps
    return {"source": os.fspath(target.path), "options": options}


def _encode_skip(skip: Skip, values: tuple[bytes, ...]) -> dict[str, Any]:
    if isinstance(skip.place, Attempt):
        return {"keys": skip.keys, "checkpoint": skip.place}
    numbers = {data: number for number, data in enumerate(dict.fromkeys(values))}
    return {"keys": skip.keys, "values": list(numbers), "ranks": [numbers[data] for data in values]}


def _decode(position: Position, data: bytes, path: str) -> Head:
    body = unseal(data, path)
    with parsing(path):
        if body["position"] != position:
            raise ValueError("it was written under another name")
        tries = tuple(Try(natural(step), natural(back), str(cause)) for step, back, cause in body.get("tries", ()))
        head = Head(_decode_target(body), tries=tries, is_chosen=bool(body.get("chosen")))
        if "skip" not in body:
            return head
        skip, values = _decode_skip(position, body["skip"])
        return head._replace(skip=skip, values=values)


def _decode_target(body: Any) -> Target:
    if "source" not in body:
        return Position(*map(natural, body["checkpoint"]))
    options = {name: item for name, item in body["options"].items() if name in _RECORDED}
    if options["rename"] is True:
        options["rename"] = _lost_function
    if steps := body["options"].get("steps"):
        return RecordedAverage(body["source"], tuple(map(natural, steps)), **options)
    return Source(body["source"], **options)


def _decode_skip(position: Position, fields: Any) -> tuple[Skip, tuple[bytes, ...]]:
    keys = tuple(map(str, fields["keys"]))
    if "checkpoint" in fields:
        return Skip(keys, Attempt.decode(fields["checkpoint"])), ()
    values = tuple(fields["values"][natural(number)] for number in fields["ranks"])
    if not values or not all(isinstance(data, bytes) for data in values):
        raise ValueError("it lacks the values of the keys that it skips")
    return Skip(keys, position), values


def _lost_function(name: str) -> str:
    raise CheckpointError(
        "the run went on from a source whose rename was a function, which cannot be recorded. "
        "Restore from that Source again"
    )
