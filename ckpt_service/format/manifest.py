"""The manifest: a checkpoint's summary, whose existence is the commit."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from ckpt_service.errors import CheckpointError
from ckpt_service.format.envelope import natural, parsing, seal, seconds, unseal
from ckpt_service.results import CheckpointInfo

MANIFEST = "manifest"
# The harm that ends in a spike may have been done this many steps before the metric showed it.
HARM_LEAD_STEPS = 5
_ATTEMPT = re.compile(r"([0-9]{6,18})-([0-9]{6,18})-step-([0-9]{1,19})")


class Kind(StrEnum):
    SHARDED = "sharded"
    LOCAL = "local"

    @classmethod
    def parse(cls, kind: str) -> Self:
        try:
            return cls(kind)
        except ValueError:
            raise CheckpointError(f"kind must be 'sharded' or 'local', not {kind!r}") from None


class Origin(StrEnum):
    """Why a checkpoint was saved."""

    ASKED = "asked"  # by the program, its schedule, a signal or an operator
    SAFETY = "safety"  # a job with no schedule had gone too long without a save
    DROP_IN = "dcp"  # by our replacement for DCP's functions


class Position(NamedTuple):
    """A place in a run's history. Checkpoints are ordered by this, never by step or clock."""

    epoch: int
    sequence: int

    @property
    def name(self) -> str:
        return f"{self.epoch:06d}-{self.sequence:06d}"


class Attempt(NamedTuple):
    """The folder of one save, committed or not."""

    position: Position
    step: int

    @property
    def name(self) -> str:
        return f"{self.position.name}-step-{self.step}"

    @classmethod
    def parse(cls, name: str) -> "Attempt | None":
        match = _ATTEMPT.fullmatch(name)
        if not match:
            return None
        attempt = cls(Position(int(match[1]), int(match[2])), int(match[3]))
        if attempt.name != name:
            return None
        return attempt

    @classmethod
    def decode(cls, fields: Any) -> "Attempt":
        """Call while `parsing`."""
        position, step = fields
        return cls(Position(*map(natural, position)), natural(step))


class Base(NamedTuple):
    """The whole checkpoint that an incremental one takes `nbytes` from. Its folder lies beside that one's."""

    attempt: Attempt
    index_checksum: int
    nbytes: int


class Baseline(NamedTuple):
    """What a job knew, when it saved, of the metric whose spikes it watches for. The next job goes on from that."""

    metric: str
    level: float = 0.0
    spread: float = 0.0
    readings: int = 0  # counted only until the warm-up is over
    calm_step: int = 0  # that of the last calm reading
    highs: int = 0  # the high readings since, with those that were not finite
    has_climbed: bool = False  # a reading since was finite

    @property
    def trusted_step(self) -> int:
        """The last step whose state no spike, present or to come, can have touched."""
        return self.calm_step - HARM_LEAD_STEPS

    @property
    def last_step_before_rise(self) -> int | None:
        """The last step that a rollback may take. None if the metric is calm."""
        if self.has_climbed:
            return self.trusted_step
        if self.highs:
            return self.calm_step  # it has gone straight to NaN, which spreads at once
        return None


@dataclass(frozen=True)
class Manifest:
    """Small whatever the size of the job, so that listing a run stays quick."""

    run_id: str
    position: Position
    step: int
    kind: Kind
    world_size: int
    nbytes: int
    metrics: dict[str, float]
    created_at: float
    index_checksum: int
    base: Base | None = None
    ranking: tuple[str, str] | None = None  # the metric and the mode of its job's Keep
    diverged: tuple[str, ...] = ()  # the first of the tensors by which it has, if it has
    origin: Origin | None = None  # formats 1 and 2 do not say
    replaces: int | None = None  # the checksum of the metadata that DCP itself had left in the run's folder
    baseline: Baseline | None = None
    parent: str | None = None  # the URL of what its lineage has started from, outside its run

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.position, self.step)

    @property
    def whole_bytes(self) -> int:
        """What it stores, and what it takes from its base."""
        if not self.base:
            return self.nbytes
        return self.nbytes + self.base.nbytes

    def encode(self) -> bytes:
        return seal(asdict(self), "the manifest, with its metrics,")

    @classmethod
    def decode(cls, data: bytes, path: str) -> Self:
        body = unseal(data, path)
        with parsing(path):
            if not body["world_size"]:
                raise ValueError("it has no ranks")
            return cls(
                run_id=str(body["run_id"]),
                position=Position(*map(natural, body["position"])),
                step=natural(body["step"]),
                kind=Kind(body["kind"]),
                world_size=natural(body["world_size"]),
                nbytes=natural(body["nbytes"]),
                metrics={str(name): float(value) for name, value in body["metrics"].items()},
                created_at=seconds(body["created_at"]),
                index_checksum=int(body["index_checksum"]),
                base=_optional(body, "base", _decode_base),
                ranking=_optional(body, "ranking", _decode_ranking),
                diverged=tuple(map(str, body.get("diverged", ()))),
                origin=_optional(body, "origin", Origin),
                replaces=_optional(body, "replaces", int),
                baseline=_optional(body, "baseline", _decode_baseline),
                parent=_optional(body, "parent", str),
            )

    def info(self, path: str) -> CheckpointInfo:
        base = None
        base_bytes = 0
        if self.base:
            base = f"{path.rpartition('/')[0]}/{self.base.attempt.name}"
            base_bytes = self.base.nbytes
        return CheckpointInfo(
            step=self.step,
            kind=self.kind.value,
            path=path,
            world_size=self.world_size,
            nbytes=self.nbytes,
            metrics=self.metrics,
            created_at=self.created_at,
            base=base,
            base_bytes=base_bytes,
            diverged=list(self.diverged),
            parent=self.parent,
        )


def _optional(body: dict[str, Any], name: str, decode: Callable[[Any], Any]) -> Any:
    field = body.get(name)
    if field is None:
        return None
    return decode(field)


def _decode_base(fields: Any) -> Base:
    return Base(Attempt.decode(fields[0]), int(fields[1]), natural(fields[2]))


def _decode_baseline(fields: Any) -> Baseline:
    metric, level, spread, readings, calm_step, highs, has_climbed = fields
    counts = natural(readings), natural(calm_step), natural(highs)
    return Baseline(str(metric), float(level), float(spread), *counts, bool(has_climbed))


def _decode_ranking(fields: Any) -> tuple[str, str]:
    return str(fields[0]), str(fields[1])
