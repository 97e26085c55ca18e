"""How ranks find each other before they have a coordinator: through the process group's store.

That takes no collective, so a rank that stays away gives an error that names it, and no hang.
"""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ckpt_service.actors import group_internals
from ckpt_service.errors import CheckpointError, name_ranks


class Rendezvous:
    """Each rank's nth one meets the other ranks' nth."""

    def __init__(self) -> None:
        self.rank, self.world_size, self.group_timeout_s = 0, 1, float("inf")
        self._store: Any = None
        if dist.is_initialized():
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CheckpointError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group. "
                "Call torch.distributed.init_process_group() before building the Checkpointer"
            )
        if self.world_size > 1:
            self.group_timeout_s = group_internals.group_timeout_s()
            self._store = group_internals.group_store()
            # torchrun's store outlives the workers that it restarts.
            root = f"ckpt-service/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
            self._prefix = f"{root}/{self._store.add(f'{root}/count/{self.rank}', 1)}"

    def missing(self, topic: str) -> list[int]:
        """The ranks that have not posted it."""
        return [rank for rank in range(self.world_size) if not self._store.check([f"{self._prefix}/{topic}/{rank}"])]

    def post(self, topic: str, message: Any) -> None:
        if self._store is not None:
            self._store.set(f"{self._prefix}/{topic}/{self.rank}", json.dumps(message))

    def collect(self, topic: str, ranks: Sequence[int], timeout_s: float, doing: str) -> list[Any]:
        """Wait for what other `ranks` post."""
        keys = [f"{self._prefix}/{topic}/{rank}" for rank in ranks]
        deadline, pause_s = time.monotonic() + timeout_s, 0.002
        try:
            # The store's own wait logs a C++ stack trace when it times out, and ignores Ctrl-C.
            while keys and not self._store.check(keys):
                if time.monotonic() > deadline:
                    missing = self.missing(topic) if topic == "hello" else set(self.missing(topic)).intersection(ranks)
                    raise CheckpointError(f"{name_ranks(missing)} did not {doing} within {timeout_s:g} s")
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, 0.05 + self.world_size / 4000)
            return [json.loads(self._store.get(key)) for key in keys]
        except RuntimeError as error:
            raise CheckpointError(
                f"lost the process group's store, waiting for {name_ranks(ranks)} to {doing}: {error}"
            ) from error
