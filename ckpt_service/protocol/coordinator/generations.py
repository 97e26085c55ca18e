"""The changeover from one generation of a job's ranks to the next. The first call of a newer one ends the present."""

from collections.abc import Callable

from ckpt_service.errors import ServiceError
from ckpt_service.protocol import Patience, Settings
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.messages.job import Caller

Listener = Callable[[Generation], None]


class Generations:
    """`before_end` is told of one that is about to end, and `on_replaced` of one that has ended for a newer one."""

    def __init__(self, settings: Settings, before_end: Listener, on_replaced: Listener) -> None:
        self._before_end = before_end
        self._on_replaced = on_replaced
        self.patience = Patience(settings, lambda: self.current.group_timeouts.shortest_s())
        self.current: Generation = Generation(-1, 0, self.patience)

    def is_past(self, caller: Caller) -> bool:
        return caller.generation < self.current.number

    def of(self, caller: Caller) -> Generation:
        """Give the caller's, which becomes the current one. Raises if it is past."""
        if self.is_past(caller):
            raise ServiceError("the group has ended")
        if caller.generation > self.current.number:
            self.end("a new one has formed")
            self._on_replaced(self.current)
            self.current = Generation(caller.generation, caller.world_size, self.patience)
        self.current.group_timeouts.note(caller.rank, caller.group_timeout_s)
        return self.current

    async def entered(self, caller: Caller) -> Generation:
        """Give the caller's, once all its ranks have entered."""
        generation = self.of(caller)
        await generation.wait_until_entered()
        return generation

    def end(self, why: str) -> None:
        self._before_end(self.current)
        self.current.end(why)
