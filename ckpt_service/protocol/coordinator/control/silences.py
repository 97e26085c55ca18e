"""For how long the coordinator has heard nothing of its job, so that it can end when that is gone."""

import asyncio

from ckpt_service.protocol.keeper.keeper import HEARTBEAT_S

# With no word from a keeper or a driver for this long, the job is gone.
ORPHAN_S = 30
_DRIVER_LOST_S = 3 * HEARTBEAT_S


class Silences:
    """Counts ticks. Unlike reading a clock, that does not take a suspended job for a dead one."""

    def __init__(self) -> None:
        self._job_s = 0
        self._driver_s = 0

    @property
    def is_job_lost(self) -> bool:
        return self._job_s >= ORPHAN_S

    @property
    def is_driver_lost(self) -> bool:
        return self._driver_s > _DRIVER_LOST_S

    async def tick(self) -> None:
        await asyncio.sleep(1)
        self._job_s += 1
        self._driver_s += 1

    def on_keeper_heard(self) -> None:
        self._job_s = 0

    def on_driver_heard(self) -> None:
        self._job_s = 0
        self._driver_s = 0
