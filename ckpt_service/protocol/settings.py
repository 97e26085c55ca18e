"""What every process of one job is told."""

from dataclasses import dataclass, field

from ckpt_service.options import Keep, Staging
from ckpt_service.storage.location import Location


@dataclass(frozen=True)
class Settings:
    location: Location
    world_size: int = 1
    read_only: bool = False
    keep: Keep = field(default_factory=Keep)
    staging: Staging = field(default_factory=Staging)
    timeout_s: float = 600.0  # for a save to commit, and for each phase of a restore
    join_timeout_s: float = 60.0  # for the last rank to call save
    stall_s: float = 600.0  # for anything that holds training up; less than the process group's timeout
