"""Whether a rank that is closing leaves its snapshots in memory, for the next job to resume from."""

from dataclasses import replace

from ckpt_service.errors import CheckpointError, is_failure
from ckpt_service.protocol import Retry
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.saving.save_job import SaveJob

_ASKING_S = 10.0


def should_linger(
    session: Session, cause: BaseException | None, last: SaveJob | None, is_stopping: bool, is_closed_by_program: bool
) -> bool:
    """They stay after a failure, and go when the job was meant to end.

    Args:
        session: That of the rank.
        cause: The exception with which it ends, if any.
        last: Its newest save or snapshot, which has settled.
        is_stopping: It has had a signal, or a request to stop.
        is_closed_by_program: The program has closed the job itself, and has not said that it is failing.
    """
    if not session.settings.has_memory_tier or session.settings.is_supervised:
        return False
    if isinstance(cause, KeyboardInterrupt):
        return False
    is_all_stored = last is not None and last.request.durable and last.is_good
    if is_failure(cause):
        return not (is_stopping and is_all_stored)
    if is_all_stored:
        return False
    # A launcher signals the other ranks when one has died, and a program's own handler may then call `sys.exit(0)`.
    is_finished = is_closed_by_program and cause is None and not is_stopping
    return not is_finished or _has_lost_a_rank(session)


def _has_lost_a_rank(session: Session) -> bool:
    coordinator = replace(session.coordinator, retry=Retry.NEVER, stop=None, timeout_s=_ASKING_S)
    try:
        return coordinator.call(Coordinator.has_lost_a_rank)
    except CheckpointError:
        return True
