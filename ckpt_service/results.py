"""The records that the public interface returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CheckpointInfo:
    """Describes a committed checkpoint.

    Attributes:
        step: The step after which it was saved.
        kind: "sharded" or "local".
        path: Its URL, which `restore` and `load` take.
        world_size: How many ranks saved it.
        nbytes: The size of the tensors that its own folder stores.
        metrics: The metrics that were given at its step.
        created_at: When it was saved, in Unix time.
        base: For an incremental checkpoint, the path of the checkpoint that has its unchanged tensors.
        base_bytes: How many bytes it takes from that base.
        diverged: The first few tensors that hold NaN or an infinity, and should not. It is normally empty.
        damaged: Whether a read of it, or of its base, has failed a check.
        parent: What its run has started from, if that is another run's checkpoint or another tool's.
        pin: The reason for which it is pinned, which may be empty. It is None if it is not pinned.
        left_behind: Whether a restore has taken the run to a state that does not follow from it. Only
            `list_checkpoints` fills in this and `pin`.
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
    diverged: list[str] = field(default_factory=list)
    damaged: bool = False
    parent: str | None = None
    pin: str | None = field(default=None, compare=False)
    left_behind: bool = field(default=False, compare=False)

    @property
    def is_good(self) -> bool:
        """This is true unless it has diverged or is known to be damaged."""
        return not (self.diverged or self.damaged)


@dataclass(frozen=True)
class Restored:
    """Says what a restore did.

    Attributes:
        step: The step that the state is now at. It is 0 in a new run.
        source: What was restored, or None if there was nothing to restore.
        tier: "memory" or "storage", or None if there was nothing to restore.
        notes: All that was not restored exactly as saved, or was matched by a rule.
    """

    step: int
    source: str | None = None
    tier: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Recovery:
    """Says how a `TrainerGroup` recovered from a failure.

    Attributes:
        step: The step that it went on from.
        world_size: How many workers it went on with.
        tier: Whether the state came from "memory" or "storage". It is None if nothing had been saved.
        seconds: The time from noticing the failure to the end of the restore.
        steps_lost: How many steps had to be repeated.
        cause: What had failed.
    """

    step: int
    world_size: int
    tier: str | None
    seconds: float
    steps_lost: int
    cause: str


@dataclass(frozen=True)
class TrainResult:
    """Says where `TrainerGroup.train` ended.

    Attributes:
        step: The last step that was taken.
        metrics: What rank 0's last step returned.
        checkpoint: The checkpoint of that step.
        recoveries: The failures that the group recovered from.
        stopped: Whether it ended early, because it was asked to stop.
    """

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
class Lag:
    """A rank that has reached no step boundary for `seconds`. `step` is the last that it has reported."""

    rank: int
    host: str
    step: int
    seconds: float


@dataclass(frozen=True)
class Stack:
    """Where `count` ranks are, of which the first few are listed. The `frames` are innermost first."""

    count: int
    ranks: list[int]
    hosts: list[str]
    doing: str
    frames: list[str]


@dataclass(frozen=True)
class Hang:
    """A job that has stood still for `seconds` since `at`, when it had finished `step`.

    `ranks` are the first few that differ from the rest, and `hosts` are theirs. Their `stacks` come first.
    """

    at: float
    step: int
    seconds: float
    cause: str
    ranks: list[int]
    hosts: list[str]
    collective: str  # what the flight recorder says, if anything
    stacks: list[Stack]
    has_passed: bool = False  # the job went on by itself, so it was a false alarm


@dataclass(frozen=True)
class RunStatus:
    """Describes a live job.

    Attributes:
        url: Its run.
        state: "starting", "running", "hung", "recovering", "stopping" or "ended".
        epoch: The number of this job among the run's jobs. It has nothing to do with epochs of data.
        step: The last step that it has reported.
        world_size: How many ranks it has.
        latest: The checkpoint that it would resume from, which is its newest good one.
        snapshot_step: The step of its newest snapshot in memory.
        uploads: The saves on their way to storage, each with `step`, `done_bytes` and `total_bytes`.
        commits: How many checkpoints it has committed.
        failed_saves: How many of its saves have failed.
        last_error: Why the last of those failed.
        lost_s: How long the slowest rank has spent in saves, or in waiting for them.
        recoveries: The failures that a `TrainerGroup` has recovered from.
        deferred_saves: How many scheduled saves had to wait for an earlier upload.
        store_unreachable_s: How long storage has not answered. It is normally 0.
        diverged: Its newest checkpoint, if that has diverged.
        lagging: The first 64 ranks that lag, each with `rank`, `host`, its last `step`, and the `seconds` since.
        hang: While it is hung, the `cause`, the `ranks` that differ from the rest, their `hosts`, and the `stacks`.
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
    diverged: CheckpointInfo | None = None
    lagging: list[Lag] = field(default_factory=list)
    hang: Hang | None = None
