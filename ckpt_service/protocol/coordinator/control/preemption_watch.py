"""Saving when the cluster is about to take a rank's node away, in a job that has no driver to see to that."""

import asyncio
from collections.abc import Callable

from ckpt_service.protocol import Settings, Transport
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.messages.commands import Action


class PreemptionWatch:
    """`nodes` gives those of the job's ranks."""

    def __init__(
        self,
        settings: Settings,
        transport: Transport,
        commands: Commands,
        is_running: Callable[[], bool],
        nodes: Callable[[], list[str]],
    ) -> None:
        self._settings = settings
        self._transport = transport
        self._commands = commands
        self._is_running = is_running
        self._nodes = nodes
        self._preempted: set[str] = set()  # that a save has been made for

    async def check(self) -> None:
        """Pause, and then ask the cluster once."""
        await asyncio.sleep(1)
        if not self._is_running():
            return
        draining = await asyncio.to_thread(self._transport.draining_nodes)
        nodes = draining.intersection(self._nodes()) - self._preempted
        if not nodes:
            return
        action = Action.SAVE
        if self._settings.stops_on_preemption:
            action = Action.STOP
            self._commands.is_preempted = True
        await self._commands.save(None, self._settings.timeout_s, action)
        self._preempted |= nodes
