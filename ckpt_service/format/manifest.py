"""The manifest: a checkpoint's summary, whose existence is the commit."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from ckpt_service.errors import CheckpointError
from ckpt_service.format.envelope import natural, parsing, seal, unseal
from ckpt_service.results import CheckpointInfo

MANIFEST = "manifest"


class Kind(StrEnum):
    SHARDED = "sharded"
    LOCAL = "local"

    @classmethod
    def parse(cls, kind: str) -> Self:
        try:
            return cls(kind)
        except ValueError:
            raise CheckpointError(f"kind must be 'sharded' or 'local', not {kind!r}") from None


class Position(NamedTuple):
    """A place in a run's history. Checkpoints are ordered by this, never by step or clock."""

    epoch: int
    sequence: int

    @property
    def name(self) -> str:
        return f"{self.epoch:06d}-{self.sequence:06d}"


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

    def encode(self) -> bytes:
        return seal(asdict(self), "the manifest, with its metrics,")

    @classmethod
    def decode(cls, data: bytes, path: str) -> Self:
        body = unseal(data, path)
        with parsing(path):
            if not 0 <= body["created_at"] < 1e11 or not body["world_size"]:
                raise ValueError("it has no ranks, or no time of saving")
            return cls(
                run_id=str(body["run_id"]),
                position=Position(*map(natural, body["position"])),
                step=natural(body["step"]),
                kind=Kind(body["kind"]),
                world_size=natural(body["world_size"]),
                nbytes=natural(body["nbytes"]),
                metrics={str(name): float(value) for name, value in body["metrics"].items()},
                created_at=float(body["created_at"]),
                index_checksum=int(body["index_checksum"]),
            )

    def info(self, path: str) -> CheckpointInfo:
        return CheckpointInfo(
            self.step, self.kind.value, path, self.world_size, self.nbytes, self.metrics, self.created_at
        )
