"""What a rank and the coordinator tell each other of a restore."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Manifest
from ckpt_service.format.envelope import pack, unpack
from ckpt_service.options import Step
from ckpt_service.protocol.messages.commands import Trouble
from ckpt_service.protocol.messages.job import LineageState
from ckpt_service.source import Source
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.stores import Location


@dataclass(frozen=True)
class RestoreRequest:
    """What a rank asks for. `source` is what the caller named, and `init_from` what an empty run starts from."""

    source: tuple[Location, Source] | None = None
    init_from: tuple[Location, Source] | None = None
    step: Step = None
    only: tuple[str, ...] | None = None
    strict: bool = True
    from_memory: bool = True
    recovering: bool = False  # inside a supervised job, which knows the run's head without asking storage
    skip_data: tuple[str, ...] = ()
    from_step: int = 0
    has_trained: bool = True  # or else the live values of `skip_data` say nothing of where the run is
    trouble: Trouble | None = None  # if it is a rollback

    @property
    def is_for_latest(self) -> bool:
        return self.source is None and self.step is None

    @property
    def names_a_step(self) -> bool:
        return isinstance(self.step, int) or bool(self.source and isinstance(self.source[1].step, int))

    @property
    def label(self) -> str:
        source = self.source and self.source[0].url
        arguments = f"{source!r}, step={self.step}, only={self.only and list(self.only)}, strict={self.strict}"
        if self.skip_data:
            arguments += f", skip_data={list(self.skip_data)}"
        return f"restore({arguments})"


class Phase(StrEnum):
    """The states of a try at a restore, in order. All ranks meet at the end of each, which errors call so."""

    PLAN = "the plan of a restore"  # open the checkpoint, and work out which of its bytes go where
    CHECK = "the check of a restore"  # find all that could go wrong, with no change to the state
    WRITE = "the end of a restore"  # read the bytes into place


class Inlet(NamedTuple):
    """Where a rank takes the bytes that other ranks have read for it, from those who know the secret."""

    host: str
    port: int
    secret: bytes


class Wants(NamedTuple):
    """What a rank is about to read that others may too. `keys` has a uint64 for each read, made of its ranges."""

    keys: bytes
    inlet: Inlet


class Seat(NamedTuple):
    """A rank's place in a ring of `size` ranks, which all make the reads with these `keys`."""

    keys: bytes
    position: int
    size: int
    successor: Inlet


class PhaseReport(NamedTuple):
    """How one phase of a restore ended on one rank."""

    error: CheckpointError | None
    notes: list[str]
    used_storage: bool = False  # for some of a snapshot
    base: Manifest | None = None  # of a whole checkpoint, if the rank has now read all of its stream there
    leftovers: dict[str, bytes] | None = None  # for each key that it restores: see `Leftover`
    wants: Wants | None = None  # in the next phase
    skipped: bytes | None = None  # the live values of the keys that are not taken back, at the end of the plan


class Leftover(NamedTuple):
    """Something in the checkpoint that a rank has no place for. It matters only if no other rank has one either."""

    what: str
    item: str
    is_mismatch: bool = True

    @staticmethod
    def encode(found: Sequence[tuple[str, str, bool]]) -> bytes:
        return zlib.compress(pack(found), 1)

    @staticmethod
    def common(encoded: Iterable[bytes]) -> "list[Leftover]":
        first, *others = (unpack(zlib.decompress(data)) for data in dict.fromkeys(encoded))
        shared = set(first).intersection(*others)
        return [Leftover(*fields) for fields in first if fields in shared]


class Verdict(NamedTuple):
    """How a phase ended for all: go on, or else try `fallback`."""

    fallback: Candidate | None
    notes: list[str]
    used_storage: bool = False
    lineage: LineageState | None = None
    seats: Sequence[Seat] = ()  # of the rank that is told, for the next phase
