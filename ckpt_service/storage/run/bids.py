"""Giving an epoch to one job alone, on a store whose create looks and then writes.

There two jobs could both create the same claim, and then write into the same folders. So each first writes a bid under
a name of its own, and only then looks for another's: at least one sees the other, and gives that epoch up. A bid stays
until its claim is written. Nobody waits for a bid, so one that a crash has left only makes the next job skip a number.
"""

import random
import re
import time
import uuid
from contextlib import suppress

from ckpt_service.errors import StorageError
from ckpt_service.storage.stores import Folder

_NAME = re.compile(r"([0-9]{6,18})\.bid-[0-9a-f]{32}")
_PAUSE_S = 0.2
# Drawing from the global generator would change the training's random stream.
_jitter = random.SystemRandom()


def listed(epochs: Folder) -> dict[str, int]:
    """Give the names of the bids, each with its epoch."""
    matches = filter(None, map(_NAME.fullmatch, epochs.names()))
    return {match[0]: int(match[1]) for match in matches}


def create_alone(epochs: Folder, name: str, claim: bytes) -> bool:
    """Create a claim, unless another job has done so or may be about to. After an error the bid stays."""
    bid = f"{name}.bid-{uuid.uuid4().hex}"
    epochs.put(bid, b"")
    rivals = [other for other, epoch in listed(epochs).items() if epoch == int(name) and other != bid]
    is_won = not rivals and epochs.create(name, claim)
    with suppress(StorageError):
        epochs.delete([bid])
    if rivals:
        time.sleep(_jitter.uniform(0, _PAUSE_S))  # both may have given up, and would meet again
    return is_won
