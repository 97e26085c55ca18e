"""Messages between the ranks of a process group, through the group's store.

That takes no collective, so a rank that stays away gives an error that names it, and no hang. This touches the
private interface of torch's process groups.
"""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, Final, Literal

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ckpt_service.errors import CheckpointError, as_checkpoint_error, name_ranks
from ckpt_service.protocol import Limit, no_limit
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.rank.group_timeout import GroupTimeout


class _Lone(Enum):
    ALONE = "alone"


# This process by itself, whatever groups it is in. None stands for the default group.
ALONE: Final = _Lone.ALONE
Group = dist.ProcessGroup | Literal[_Lone.ALONE] | None


def group_size(group: Group) -> int:
    """Count the ranks of `group`, or of the default one. Raises unless this process is one of them."""
    if group is ALONE:
        return 1
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise CheckpointError(
            "process_group must be a process group that this rank is in. Ranks outside it build no Checkpointer"
        )
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise CheckpointError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group. "
            "Call torch.distributed.init_process_group() before building the Checkpointer"
        )
    return dist.get_world_size(group) if dist.is_initialized() else 1


def on_all_ranks(group: Group, doing: str, work: Callable[[], str | None]) -> None:
    """Do some work, and raise on all ranks unless it has ended well on all, and with the same result."""
    board, cause = Board(group), None
    try:
        report = {"result": work()}
    except Exception as error:
        cause, report = error, {"failure": str(as_checkpoint_error(error))}
    others, timeout_s = range(1, board.world_size), board.group_timeout_s()
    if board.rank:
        board.post("report", report)
        (failure,) = board.collect("verdict", [0], timeout_s, doing)
        board.post("heard", None)
    else:
        reports = [report, *board.collect("report", others, timeout_s, doing)]
        errors = {rank: CheckpointError(item["failure"]) for rank, item in enumerate(reports) if "failure" in item}
        odd = next((item for item in reports if item != report), None)
        failure = odd and [
            f"every rank must {doing} the same, but found {report.get('result')} and {odd.get('result')}"
        ]
        board.post("verdict", failure := [str(common_error(errors, len(reports)))] if errors else failure)
        board.collect("heard", others, timeout_s, doing)  # this rank holds the store
    if failure:
        raise CheckpointError(failure[0]) from (cause.__cause__ if isinstance(cause, CheckpointError) else cause)


class Board:
    """Messages by topic and rank, in the group's store. Each rank's nth board is the other ranks' nth."""

    def __init__(self, group: Group) -> None:
        self.world_size = group_size(group)
        self.rank = 0
        self.group_timeout_s: Limit = no_limit
        self.store_host: str | None = None
        if self.world_size > 1 and group is not ALONE:
            group = group or distributed_c10d._get_default_group()
            self.rank = dist.get_rank(group)
            inner = self._store = distributed_c10d._get_process_group_store(group)
            while isinstance(inner, dist.PrefixStore):
                inner = inner.underlying_store
            self.store_host = inner.host if isinstance(inner, dist.TCPStore) else None
            self.group_timeout_s = GroupTimeout(group)
            # torchrun's store outlives the workers that it restarts.
            root = f"ckpt-service/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
            self._prefix = f"{root}/{self._store.add(f'{root}/count/{self.rank}', 1)}"

    def post(self, topic: str, message: Any) -> None:
        if self.world_size > 1:
            with suppress(RuntimeError):  # rank 0 holds the store, and whoever waits will find that it has gone
                self._store.set(self._key(topic, self.rank), json.dumps(message))

    def collect(self, topic: str, ranks: Sequence[int], timeout_s: float, doing: str, advice: str = "") -> list[Any]:
        """Wait for what other `ranks` post, and raise an error that one of them has posted."""
        keys, deadline, pause_s = [self._key(topic, rank) for rank in ranks], time.monotonic() + timeout_s, 0.002
        try:
            # The store's own wait logs a C++ stack trace when it times out, and ignores Ctrl-C.
            while keys and not self._store.check(keys):
                if time.monotonic() > deadline:
                    expected = range(self.world_size) if topic == "hello" else ranks
                    missing = [rank for rank in expected if not self._store.check([self._key(topic, rank)])]
                    raise CheckpointError(f"{name_ranks(missing)} did not {doing} within {timeout_s:g} s{advice}")
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, 0.05 + self.world_size / 4000)
            messages = [json.loads(self._store.get(key)) for key in keys]
        except RuntimeError as error:
            raise CheckpointError(
                f"lost the process group's store, waiting for {name_ranks(ranks)} to {doing}: {error}"
            ) from error
        for message in messages:
            if message and "error" in message:
                raise CheckpointError(message["error"])
        return messages

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._prefix}/{topic}/{rank}"
