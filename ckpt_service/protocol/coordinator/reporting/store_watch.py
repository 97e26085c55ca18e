"""Whether the run's store answers. Requests are retried in silence for minutes, and none is made between saves."""

import asyncio
from collections.abc import Callable

from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Settings, now
from ckpt_service.protocol.coordinator.reporting.journal import Journal


class StoreWatch:
    def __init__(self, settings: Settings, probe: Callable[[], object], journal: Journal) -> None:
        self._url = settings.location.url
        self._probe = probe
        self._journal = journal
        self._limit_s = min(30.0, settings.timeout_s / 4)
        self._silent_since: float | None = None

    @property
    def unreachable_s(self) -> float:
        """0 until that has lasted long enough to be worth a warning."""
        silent_s = 0.0
        if self._silent_since is not None:
            silent_s = now() - self._silent_since
        if silent_s >= self._limit_s:
            return silent_s
        return 0.0

    async def check(self) -> None:
        """Pause, and then ask the store once."""
        await asyncio.sleep(self._limit_s / 2)
        self._silent_since = self._silent_since or now()
        probe = asyncio.ensure_future(asyncio.to_thread(self._probe))
        while not (await asyncio.wait([probe], timeout=self._limit_s / 2))[0]:
            self._warn("it does not answer")
        try:
            probe.result()
        except CheckpointError as error:
            self._warn(str(error))
            return
        if self.unreachable_s:
            self._journal.warn(f"{self._url} can be reached again, after {self.unreachable_s:.0f} s")
        self._silent_since = None

    def _warn(self, cause: str) -> None:
        if silent_s := self.unreachable_s:
            self._journal.warn(f"{self._url} has been unreachable for {silent_s:.0f} s: {cause}", "store")
