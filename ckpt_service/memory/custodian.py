"""A process that only holds an arena open, so that its snapshots outlive the rank, the keeper and their Ray cluster.

A rank that uses the arena locks its file. The custodian ends once no rank has for `linger_s`, or at once if there is
then no snapshot in it. It has no socket and no file: the next job on the host finds it by its command line.
"""

import fcntl
import json
import signal
import sys
import time
from typing import NamedTuple

from ckpt_service.memory.ledger import Ledger

_POLL_S = 0.2
# A custodian shares the lock for a moment, to see whether a rank has it. Only one that is frozen takes this long.
_LOOKING_S = 30.0


class Charge(NamedTuple):
    """What a custodian holds. This is its one argument, as JSON."""

    run_key: str
    job: str
    descriptor: int
    buffer_bytes: int
    buffers: int
    linger_s: float


def lock_for_rank(descriptor: int) -> bool:
    """Lock an arena, unless another rank has. This waits while a custodian is looking."""
    deadline = time.monotonic() + _LOOKING_S
    while _try_to_lock(descriptor, fcntl.LOCK_SH) and time.monotonic() < deadline:
        if _try_to_lock(descriptor, fcntl.LOCK_EX):
            return True
        time.sleep(_POLL_S / 10)
    return False


def _try_to_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # so that `kill` frees the memory
    charge = Charge(*json.loads(sys.argv[1]))
    ledger = Ledger(charge.descriptor, charge.buffer_bytes * charge.buffers)
    used_at = time.monotonic()
    while True:
        if _try_to_lock(charge.descriptor, fcntl.LOCK_SH):
            if ledger.is_empty or time.monotonic() > used_at + charge.linger_s:
                return
            fcntl.flock(charge.descriptor, fcntl.LOCK_UN)
        else:
            used_at = time.monotonic()
        time.sleep(_POLL_S)


if __name__ == "__main__":
    main()
