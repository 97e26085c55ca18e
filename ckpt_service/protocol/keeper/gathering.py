"""A keeper as its node's speaker: it gathers the calls that all ranks make at once, and makes one for them all.

The coordinator replies as soon as it has an answer to any of them, and the speaker then asks again for the rest. So a
rank that is told to send more, or gets an error, holds up no other. All such calls may be repeated, and the speaker
promises nothing: if it fails, each rank calls the coordinator itself.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field, replace

from ckpt_service.errors import SilenceError, as_checkpoint_error
from ckpt_service.protocol import MARGIN_S, Settings, Tasks, Transport
from ckpt_service.protocol.messages.job import Call, Reply
from ckpt_service.protocol.messages.saving import KeeperListener

# How long a call waits for those of the node's other ranks. The last rank's call never waits.
GATHER_S = 0.1


@dataclass
class _Round:
    """The calls of one method that have no reply yet."""

    count: int = 0
    unsent: dict[asyncio.Future[Reply], Call] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None


class Gathering:
    """Speaks to the coordinator that has the name `coordinator`, and never to its replacement unasked."""

    def __init__(self, transport: Transport, settings: Settings, coordinator: str, tasks: Tasks) -> None:
        peer = transport.peer(KeeperListener, coordinator, settings.timeout_s + MARGIN_S)  # type: ignore[type-abstract]
        self._coordinator = replace(peer, title="the coordinator")
        self._tasks = tasks
        self._rounds: dict[tuple[str, str], _Round] = defaultdict(_Round)  # by the coordinator's id and the method

    async def speak(self, coordinator_id: str, ranks: int, call: Call) -> Reply:
        """Make `call` together with those of the node's `ranks`. Raises if it may not have been heard."""
        loop = asyncio.get_running_loop()
        found = self._rounds[coordinator_id, call.method]
        reply: asyncio.Future[Reply] = loop.create_future()
        found.unsent[reply] = call
        found.count += 1
        if found.count % ranks == 0:  # the ranks may be waiting for several saves
            self._send(coordinator_id, found)
        elif found.timer is None:
            found.timer = loop.call_later(GATHER_S, self._send, coordinator_id, found)
        try:
            return await asyncio.shield(reply)
        finally:
            found.count -= 1

    def _send(self, coordinator_id: str, found: _Round) -> None:
        if found.timer:
            found.timer.cancel()
        self._tasks.start(self._see_through(coordinator_id, found.unsent))
        found.timer = None
        found.unsent = {}

    async def _see_through(self, coordinator_id: str, calls: dict[asyncio.Future[Reply], Call]) -> None:
        try:
            while waiting := [reply for reply in calls if not reply.done()]:
                asked = [calls[reply] for reply in waiting]
                replies = await self._coordinator.ask(KeeperListener.hear, coordinator_id, asked)
                for place in replies:
                    waiting[place].set_result(replies[place])
        except SilenceError as error:
            # A rank that called by itself would only wait as long again.
            for reply in waiting:
                reply.set_result(Reply(error=as_checkpoint_error(error)))
        except Exception as error:
            for reply in waiting:
                reply.set_exception(as_checkpoint_error(error))
