"""Messages between the ranks of a process group, through the group's store.

That takes no collective, so a rank that stays away gives an error that names it, and no hang. This touches the
private interface of torch's process groups.

torchrun's store outlives the ranks that it restarts, with all that they have posted, and its hosts do not agree on how
often that has happened. So rank 0 gives each *start* of the ranks a new name, under which they post. A rank takes a
seat in a start, unless an earlier process of that rank has. If it has come before rank 0 and sat down in the last
start, where it finds no answer, it moves to the new one.
"""

import functools
import json
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, Final, Literal

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ckpt_service.errors import CheckpointError, as_checkpoint_error, name_ranks, outside_cause
from ckpt_service.protocol import Limit, no_limit
from ckpt_service.protocol.coordinator.barriers import common_error
from ckpt_service.rank.connections.group_timeout import GroupTimeout

_START = "ckpt-service/start"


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
    if not dist.is_initialized():
        return 1
    return dist.get_world_size(group)


def on_all_ranks(group: Group, doing: str, work: Callable[[], str | None]) -> None:
    """Do some work, and raise on all ranks unless it has ended well on all, and with the same result."""
    mailbox = Mailbox(group)
    cause = None
    try:
        report = {"result": work()}
    except Exception as error:
        cause = error
        report = {"failure": str(as_checkpoint_error(error))}
    others = range(1, mailbox.world_size)
    timeout_s = mailbox.group_timeout_s()
    if mailbox.rank:
        mailbox.post("report", report)
        (verdict,) = mailbox.collect("verdict", [0], timeout_s, doing)
        mailbox.post("heard", None)
    else:
        verdict = _verdict_on([report, *mailbox.collect("report", others, timeout_s, doing)], doing)
        mailbox.post("verdict", verdict)
        mailbox.collect("heard", others, timeout_s, doing)  # this rank holds the store
    if verdict:
        raise CheckpointError(verdict["failure"]) from outside_cause(cause)


def _verdict_on(reports: list[dict[str, Any]], doing: str) -> dict[str, str]:
    """Give the failure that all ranks raise, or nothing if they agree."""
    errors = {rank: CheckpointError(report["failure"]) for rank, report in enumerate(reports) if "failure" in report}
    if errors:
        return {"failure": str(common_error(errors, len(reports)))}
    first = reports[0]
    for report in reports:
        if report != first:
            return {"failure": f"every rank must {doing} the same, but found {first['result']} and {report['result']}"}
    return {}


class Mailbox:
    """Messages by topic and rank, in the group's store. Each rank's nth mailbox is the other ranks' nth."""

    def __init__(self, group: Group) -> None:
        self.world_size = group_size(group)
        self.rank = 0
        self.group_timeout_s: Limit = no_limit
        self.store_host: str | None = None
        self._is_reused = False  # whether the store may have served earlier starts
        self._start: str | None = None
        self._prefix: str | None = None  # once this rank has a seat in that start
        self._posted: dict[str, Any] = {}
        if self.world_size > 1 and group is not ALONE:
            group = group or distributed_c10d._get_default_group()
            self.rank = dist.get_rank(group)
            inner = distributed_c10d._get_process_group_store(group)
            self._store = inner
            while isinstance(inner, dist.PrefixStore):
                inner = inner.underlying_store
            if isinstance(inner, dist.TCPStore):
                self.store_host = inner.host
            self.group_timeout_s = GroupTimeout(group)
            self._is_reused = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if self.rank == 0 and not self._newest_start().startswith(_process_name(os.getpid())):
                self.start_anew()
            self._move_to(self._newest_start())

    def start_anew(self) -> None:
        """On rank 0, keep what has been posted so far from the ranks of a later start."""
        if self._is_reused:
            with suppress(RuntimeError):
                self._store.set(_START, f"{_process_name(os.getpid())}-{uuid.uuid4().hex}")

    def post(self, topic: str, message: Any) -> None:
        self._posted[topic] = message
        if self._prefix:
            with suppress(RuntimeError):  # rank 0 holds the store, and whoever waits will find that it has gone
                self._store.set(self._key(topic, self.rank), json.dumps(message))

    def collect(self, topic: str, ranks: Sequence[int], timeout_s: float, doing: str, advice: str = "") -> list[Any]:
        """Wait for what other `ranks` post, and raise an error that one of them has posted."""
        deadline = time.monotonic() + timeout_s
        pause_s = 0.002
        try:
            # The store's own wait logs a C++ stack trace when it times out, and ignores Ctrl-C.
            while ranks and not self._have_posted(topic, ranks):
                if time.monotonic() > deadline:
                    missing = self._missing(topic, ranks)
                    raise CheckpointError(f"{name_ranks(missing)} did not {doing} within {timeout_s:g} s{advice}")
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, 0.05 + self.world_size / 4000)
            messages = [json.loads(self._store.get(self._key(topic, rank))) for rank in ranks]
        except RuntimeError as error:
            raise CheckpointError(
                f"lost the process group's store, waiting for {name_ranks(ranks)} to {doing}: {error}"
            ) from error
        for message in messages:
            if message and "error" in message:
                raise CheckpointError(message["error"])
        return messages

    def _have_posted(self, topic: str, ranks: Sequence[int]) -> bool:
        start = self._newest_start()  # first, since rank 0 posts its last word before it starts anew
        if self._prefix and self._store.check([self._key(topic, rank) for rank in ranks]):
            return True
        if self.rank and start != self._start:
            self._move_to(start)
        return False

    def _missing(self, topic: str, ranks: Sequence[int]) -> list[int]:
        if not self._prefix:
            return [0]  # which has named no start in which this rank has a seat
        if topic == "hello":
            ranks = range(self.world_size)
        return [rank for rank in ranks if not self._store.check([self._key(topic, rank)])]

    def _newest_start(self) -> str:
        """Give its name, which is empty until a rank 0 has come."""
        if not self._is_reused:
            return "only"
        if not self._store.check([_START]):
            return ""
        return self._store.get(_START).decode()

    def _move_to(self, start: str) -> None:
        self._start = start
        self._prefix = None
        root = f"ckpt-service/{start}/{self.world_size}"  # or a job that grows would have free seats in the last
        if start and (not self._is_reused or self._takes_seat(f"{root}/seat/{self.rank}")):
            count = self._store.add(f"{root}/count/{self.rank}", 1)
            self._prefix = f"{root}/{count}"
            for topic, message in self._posted.items():
                self.post(topic, message)

    def _takes_seat(self, seat: str) -> bool:
        name = _process_name(os.getpid())
        return self._store.compare_set(seat, "", name).decode() == name

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._prefix}/{topic}/{rank}"


@functools.cache
def _process_name(pid: int) -> str:
    """Make a name that no other process has had, on any host. A fork has another `pid`."""
    return uuid.uuid4().hex
