"""Background work on an event loop, which keeps no task alive by itself."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from ckpt_service.errors import CheckpointError

log = logging.getLogger("ckpt_service")

_RETRY_S = 1.0


class Tasks:
    """An error in a task is given to `warn`, with the traceback."""

    def __init__(self, warn: Callable[[str], None] = log.error) -> None:
        self._warn = warn
        self._running: set[asyncio.Task[Any]] = set()
        self._loops: list[asyncio.Task[None]] = []

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def repeat(self, what: str, turn: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Await `turn` again and again until cancelled. An error ends one turn, and is reported unless it repeats."""

        async def loop() -> None:
            last_error = None
            while True:
                try:
                    await turn()
                    last_error = None
                except Exception as error:
                    if repr(error) != last_error:
                        self._report(f"{what} failed, and will be tried again", error)
                    last_error = repr(error)
                    await asyncio.sleep(_RETRY_S)

        task = asyncio.create_task(loop())
        self._loops.append(task)
        return task

    def stop_repeating(self) -> None:
        for task in self._loops:
            task.cancel()

    async def finish(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._report("background work failed", error)

    def _report(self, what: str, error: BaseException) -> None:
        if isinstance(error, CheckpointError):
            detail = str(error)
        else:
            detail = "".join(traceback.format_exception(error))
        self._warn(f"{what}: {detail.rstrip()}")


async def is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):  # unlike wait_for, it never loses a cancellation
            await event.wait()
    return event.is_set()


def now() -> float:
    """Read the running loop's clock."""
    return asyncio.get_running_loop().time()
