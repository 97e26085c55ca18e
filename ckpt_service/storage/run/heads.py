"""Heads: "from here the run goes on from X".

Nothing else says that a rollback took place, and no checksum chain leads to a head. So each is stored twice.
"""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ckpt_service.errors import CheckpointError, DamageError, StorageError
from ckpt_service.format import Position
from ckpt_service.format.envelope import natural, parsing, seal, unseal
from ckpt_service.options import Source
from ckpt_service.storage.stores import Folder

_NAME = re.compile(r"([0-9]{6,18})-([0-9]{6,18})(\.copy)?")
# What a head keeps of a Source. Never trust_pickle: reading a run must not be able to run code.
_RECORDED = ("only", "strict", "start_step", "keys", "rename", "param_names")

Target = Position | Source


class Heads:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._read: dict[Position, Target] = {}  # they never change

    def positions(self) -> list[Position]:
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        found = {match[0].partition(".")[0]: Position(int(match[1]), int(match[2])) for match in matches}
        return sorted(position for name, position in found.items() if name == position.name)

    def write(self, position: Position, target: Target) -> None:
        data = _encode(position, target)
        first, copy = _names(position)
        if not self._folder.create(first, data):
            raise StorageError(f"{self._folder.url_of(first)} already exists")
        self._folder.put(copy, data)  # a pruning may have mended it already

    def read(self, position: Position) -> Target:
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

    def _read_one(self, position: Position, name: str) -> Target:
        return self._folder.read(name, functools.partial(_decode, position))


def _names(position: Position) -> tuple[str, str]:
    return position.name, f"{position.name}.copy"


def _encode(position: Position, target: Target) -> bytes:
    if isinstance(target, Position):
        return seal({"position": position, "checkpoint": target}, "a head")
    options = {name: getattr(target, name) for name in _RECORDED}
    options["rename"] = callable(target.rename) or target.rename
    return seal({"position": position, "source": os.fspath(target.path), "options": options}, "the source's options")


def _decode(position: Position, data: bytes, path: str) -> Target:
    body = unseal(data, path)
    with parsing(path):
        if body["position"] != position:
            raise ValueError("it was written under another name")
        if "source" not in body:
            return Position(*map(natural, body["checkpoint"]))
        options = {name: body["options"][name] for name in _RECORDED}
        if options["rename"] is True:
            options["rename"] = _lost_function
        return Source(body["source"], **options)


def _lost_function(name: str) -> str:
    raise CheckpointError(
        "the run went on from a source whose rename was a function, which cannot be recorded. "
        "Restore from that Source again"
    )
