"""The calls that all ranks make to the coordinator at once. They go through the node's speaker, if it has one.

A rank whose speaker is dead or silent, or cannot reach the coordinator that the rank knows, makes the call itself, and
all later ones until it is given a speaker again. So the coordinator may get such a call twice, and may get it late.
"""

import threading
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.protocol import Method, P, T
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.protocol.messages.job import Call, Reply, Speaker
from ckpt_service.rank.connections.session import Session

# A rank that waits asks its speaker this often whether it is there, and gives it as long to answer.
_SILENCE_S = 1.0


def call_together(session: Session, method: Method[Coordinator, P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a call, and block for its result."""
    speaker = session.speaker
    reply = None
    if speaker:
        reply = _spoken(session, speaker, Call(method.__name__, args))
    if reply is None:
        return session.coordinator.call(method, *args, **kwargs)
    if reply.error:
        raise as_checkpoint_error(reply.error)
    return reply.result


def send_together(
    session: Session, method: Method[Coordinator, P, T], *args: P.args, **kwargs: P.kwargs
) -> futures.Future[T]:
    """Begin a call. A thread watches the speaker meanwhile."""
    answer: futures.Future[T] = futures.Future()

    def call() -> None:
        try:
            answer.set_result(call_together(session, method, *args, **kwargs))
        except Exception as error:
            answer.set_exception(as_checkpoint_error(error))

    if session.speaker:
        with suppress(RuntimeError):  # Python starts no thread once the program is ending
            threading.Thread(target=call, name="ckpt-call", daemon=True).start()
            return answer
    return session.coordinator.send(method, *args, **kwargs)


def _spoken(session: Session, speaker: Speaker, call: Call) -> Reply | None:
    """Have the speaker make the call, or else give the speaker up while the other ranks are still waiting."""
    silence_s = min(_SILENCE_S, session.patience.join_s() / 4)
    keeper = replace(session.transport.peer(Keeper, speaker.keeper, silence_s), stop=session.stop)
    try:
        answer = keeper.send(Keeper.speak, session.joined.coordinator_id, speaker.ranks, call)
        awaited: list[futures.Future[Any]] = [answer, session.stop]
        while not futures.wait(awaited, silence_s, futures.FIRST_COMPLETED).done:
            keeper.call(Keeper.ping)
        return keeper.wait(answer)
    except CheckpointError:
        if session.speaker is speaker:
            session.speaker = None
        return None
