"""The records that the public interface returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint. `path` can be given to `restore` and `load`; `created_at` is Unix time.

    Its folder stores `nbytes` of tensors. An incremental one takes `base_bytes` more from the checkpoint at `base`.
    """

    step: int
    kind: str
    path: str
    world_size: int
    nbytes: int
    metrics: dict[str, float]
    created_at: float
    base: str | None = None
    base_bytes: int = 0


@dataclass(frozen=True)
class Restored:
    """What a restore did. `source` and `tier` are None if there was nothing to restore."""

    step: int
    source: str | None = None
    tier: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Recovery:
    """How a `TrainerGroup` got over a failure. `seconds` runs from noticing it to the end of the restore."""

    step: int
    world_size: int
    tier: str | None
    seconds: float
    steps_lost: int
    cause: str


@dataclass(frozen=True)
class TrainResult:
    """Where `TrainerGroup.train` ended, with rank 0's last metrics. `stopped` is true after a remote stop."""

    step: int
    metrics: dict[str, float]
    checkpoint: CheckpointInfo
    recoveries: list[Recovery] = field(default_factory=list)
    stopped: bool = False


@dataclass(frozen=True)
class Upload:
    """A save on its way to storage."""

    step: int
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class RunStatus:
    """A live job. `state` is "starting", "running", "recovering", "stopping" or "ended".

    `lost_s` is how long the slowest rank's training thread has spent in saves or waiting for them.
    `store_unreachable_s` is 0 unless the store has failed to answer for a while.
    """

    url: str
    state: str
    epoch: int
    step: int
    world_size: int
    latest: CheckpointInfo | None
    snapshot_step: int | None
    uploads: list[Upload]
    commits: int
    failed_saves: int
    last_error: str | None
    lost_s: float
    recoveries: list[Recovery]
    deferred_saves: int = 0
    store_unreachable_s: float = 0.0
