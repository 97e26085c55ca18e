"""What every process of one job is told."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ckpt_service.errors import CheckpointError
from ckpt_service.options import (
    SIGNALS,
    Keep,
    Rollback,
    Schedule,
    Staging,
    chosen_buffers,
    chosen_on_hang,
    flag,
    option,
    seconds,
    signal_numbers,
)
from ckpt_service.storage.stores import Location, environment

# A job with no schedule saves when it has gone this long without a save.
SAFETY_S = 1800.0


@dataclass(frozen=True)
class Settings:
    location: Location
    read_only: bool
    schedule: Schedule
    keep: Keep
    staging: Staging
    timeout_s: float  # for a save to commit, and for each phase of a restore
    join_timeout_s: float  # for the last rank to call save, at most: waits ask `Patience`
    incremental: bool = False
    signals: tuple[int, ...] = ()
    signal_timeout_s: float = 20
    check_finite: bool = True
    buffers: str | None = None
    safety_s: float | None = None
    rollback: Rollback | None = None
    on_hang: str = "warn"
    variables: Mapping[str, str] = field(default_factory=environment.capture, repr=False)
    is_supervised: bool = False  # a driver replaces ranks that die, moves off draining nodes, and ends the services
    stops_on_preemption: bool = True  # or else it only saves
    announces_commits: bool = False  # to all ranks, at an agreed boundary
    writes_pointers: bool = False  # which keep checkpoints for as long as someone else keeps them
    is_drop_in: bool = False  # it serves the replacements for DCP's functions, and keeps no record

    @classmethod
    def of(
        cls,
        url: str | os.PathLike[str],
        schedule: Schedule | None = None,
        keep: Keep | None = None,
        staging: Staging | None = None,
        read_only: bool = False,
        timeout_s: float = 600,
        join_timeout_s: float = 60,
        storage_options: Mapping[str, Any] | None = None,
        incremental: bool = False,
        signals: Iterable[int] = SIGNALS,
        signal_timeout_s: float = 20,
        check_finite: bool = True,
        buffers: str | None = None,
        rollback: Rollback | None = None,
        on_hang: str = "warn",
    ) -> Self:
        """Check the options of a Checkpointer."""
        safety_s = None
        if schedule is None and not read_only:
            safety_s = SAFETY_S
        schedule = option("schedule", schedule, Schedule)
        if read_only and schedule != Schedule():
            raise CheckpointError("a read_only Checkpointer never saves, so it takes no schedule")
        if rollback is not None:
            rollback = option("rollback", rollback, Rollback)
        if read_only and rollback:
            raise CheckpointError("a read_only Checkpointer records nothing, so it takes no rollback")
        if read_only:
            signals = ()
        return cls(
            Location.of(url, storage_options),
            bool(read_only),
            schedule,
            option("keep", keep, Keep),
            option("staging", staging, Staging),
            seconds("timeout_s", timeout_s),
            seconds("join_timeout_s", join_timeout_s),
            flag("incremental", incremental),
            signal_numbers(signals),
            seconds("signal_timeout_s", signal_timeout_s),
            flag("check_finite", check_finite),
            chosen_buffers(buffers),
            safety_s,
            rollback,
            chosen_on_hang(on_hang),
        )

    @property
    def safety_saves(self) -> int:
        """How many of them are kept."""
        if self.rollback:
            return self.rollback.max_tries  # so that each try can go further back
        return 1

    @property
    def has_memory_tier(self) -> bool:
        return self.schedule.memory_every_steps is not None
