"""The coordinator's side of a speaker's call, which holds one call from each of several ranks."""

import asyncio

from ckpt_service.errors import as_checkpoint_error
from ckpt_service.protocol import Service, Tasks
from ckpt_service.protocol.messages.job import Call, Reply


async def first_replies(service: Service, calls: list[Call], tasks: Tasks) -> dict[int, Reply]:
    """Make all `calls`, and once any has ended give the replies that there are, by their places. The rest go on.

    To wait for all could be to wait for ever: the others may be waiting for the rank that has its reply to call again.
    """
    running = [tasks.start(_reply(service, call)) for call in calls]
    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    return {place: task.result() for place, task in enumerate(running) if task.done()}


async def _reply(service: Service, call: Call) -> Reply:
    try:
        return Reply(await getattr(service, call.method)(*call.args))
    except Exception as error:
        return Reply(error=as_checkpoint_error(error))
