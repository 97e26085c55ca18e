"""What ranks, keepers and the coordinator tell each other. None of it needs torch to be read."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt_service.errors import CheckpointError
from ckpt_service.format.manifest import Kind
from ckpt_service.options import Source
from ckpt_service.storage.choice import Candidate
from ckpt_service.storage.location import Location
from ckpt_service.storage.run import Attempt
from ckpt_service.storage.writer import Claim


class Opened(NamedTuple):
    claim: Claim | None  # None for a reader
    has_checkpoints: bool


class Holdings(NamedTuple):
    """A rank's pieces and values. Ranks that hold the same names have the very same `catalog`.

    It is msgpack: the entries, then (name, TensorInfo, flat, order, dimensions) for each piece, then
    (name, is per rank) for each value. `regions` has each piece's starts and sizes, as int64.
    """

    catalog: bytes
    regions: bytes


@dataclass(frozen=True)
class SaveRequest:
    step: int
    kind: Kind
    scheduled: bool = False
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{'a scheduled ' if self.scheduled else ''}save({self.step}, kind={self.kind.value!r})"


class Ticket(NamedTuple):
    """A rank's part in a save. `writes` has a flag for each of its pieces, then for each of its values."""

    attempt: Attempt
    writes: bytes


class Receipt(NamedTuple):
    """A rank's data and part are durable. `digests` is msgpack: (name, digest, must be equal) rows."""

    part_checksum: int
    nbytes: int
    digests: bytes


@dataclass(frozen=True)
class RestoreRequest:
    """`source` is what the caller named, and `init_from` what a run with no checkpoints starts from."""

    source: tuple[Location, Source] | None = None
    init_from: tuple[Location, Source] | None = None
    step: int | None = None
    only: tuple[str, ...] | None = None
    strict: bool = True

    @property
    def label(self) -> str:
        source = self.source and self.source[0].url
        return f"restore({source!r}, step={self.step}, only={self.only and list(self.only)}, strict={self.strict})"


class Progress(NamedTuple):
    """How one phase of a restore ended on one rank."""

    error: CheckpointError | None
    notes: list[str]


class Verdict(NamedTuple):
    """How a phase ended for all: go on, or else try `fallback`."""

    fallback: Candidate | None
    notes: list[str]
