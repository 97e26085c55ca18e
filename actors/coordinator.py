"""The coordinator as a Ray actor. It outlives the trainers, so that saves they have staged still commit."""

import asyncio
import uuid

from xxhash import xxh3_64_hexdigest

from ckpt_service.actors.rpc import exit_self
from ckpt_service.protocol.coordinator import Coordinator
from ckpt_service.protocol.messages import Opened
from ckpt_service.protocol.settings import Settings

TITLE = "the coordinator"
HEARTBEAT_S = 5
# With no word from any keeper for this long, the job's nodes are gone.
ORPHAN_S = 300


def name_prefix(url: str) -> str:
    return f"coordinator/{xxh3_64_hexdigest(url.encode(errors='surrogatepass'))}/"


def new_name(settings: Settings) -> str:
    """Each job has its own, so that a new job on a run never depends on an old one's code or credentials."""
    return ("reader/" if settings.read_only else name_prefix(settings.location.url)) + uuid.uuid4().hex


class CoordinatorActor(Coordinator):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._silent_s = 0
        self._watch: asyncio.Task[None] | None = None

    async def open(self) -> Opened:
        # A reader's has no keepers, and ends with the process that started it.
        if self._watch is None and not self._settings.read_only:
            self._watch = asyncio.create_task(self._exit_when_orphaned())
        return await super().open()

    async def heartbeat(self) -> None:
        self._silent_s = 0

    async def _exit_when_orphaned(self) -> None:
        # Counting ticks, unlike reading a clock, does not take a suspended job for a dead one.
        while self._silent_s < ORPHAN_S:
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_s += HEARTBEAT_S
        exit_self()
