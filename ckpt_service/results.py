"""The records that the public interface returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint. `path` can be given to `restore` and `load`; `created_at` is Unix time."""

    step: int
    kind: str
    path: str
    world_size: int
    nbytes: int
    metrics: dict[str, float]
    created_at: float


@dataclass(frozen=True)
class Restored:
    """What a restore did. `source` and `tier` are None if there was nothing to restore."""

    step: int
    source: str | None = None
    tier: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TrainResult:
    """Where `TrainerGroup.train` ended, with rank 0's last metrics."""

    step: int
    metrics: dict[str, float]
    checkpoint: CheckpointInfo
