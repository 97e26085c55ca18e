"""How the ranks of a process group agree on a cluster and a coordinator: through the group's store.

That takes no collective, so a rank that stays away gives an error that names it, and no hang. This touches the
private interface of torch's process groups.
"""

import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ckpt_service.errors import CheckpointError, abbreviate, name_ranks
from ckpt_service.protocol import MARGIN_S, Settings, Transport, names
from ckpt_service.protocol.messages import Caller
from ckpt_service.rank.keeper_link import KeeperLink
from ckpt_service.rank.session import Session

# How long a rank that is failing waits for the others to close.
_FAILING_WAIT_S = 5.0
_BUILDING = "build a Checkpointer"


def open_session(transport: Transport, settings: Settings) -> Session:
    """Start a job on the ranks of the default process group. Rank 0 finds or starts the cluster."""
    board, session = _Board(), None
    settings, others = settings.within(board.group_timeout_s), range(1, board.world_size)

    def wait_for_others(failing: bool) -> None:
        # Ray kills a process that is still connected when its cluster stops, and rank 0 holds the store.
        with suppress(CheckpointError):
            board.collect(
                "closed", () if board.rank else others, _FAILING_WAIT_S if failing else settings.timeout_s, "close"
            )

    def disconnect(failing: bool) -> None:
        transport.disconnect(lambda: wait_for_others(failing))
        board.post("closed", None)

    def join(coordinator: str) -> Session:
        joined = Session(transport, settings, Caller(0, board.rank, board.world_size), coordinator, None)
        joined.keeper = None if settings.read_only else KeeperLink(transport, settings, coordinator)
        joined.after_close = disconnect
        return joined

    try:
        if board.rank:
            _greet(board, settings, [0])
            (answer,) = board.collect("answer", [0], settings.timeout_s + MARGIN_S, _BUILDING)
            transport.connect(answer["address"])
            if not transport.names(answer["name"]):
                raise CheckpointError("the coordinator is not on this process's Ray cluster: all ranks must use one")
            session = join(answer["name"])
        else:
            try:
                hellos = _greet(board, settings, others)
                _check_agreement([_hello(settings), *hellos], address := transport.find_cluster())
                address = transport.connect(address, None if settings.read_only else settings.location.url)
                session = join(name := names.new_coordinator(settings))
            except CheckpointError as error:
                board.post("answer", {"error": str(error)})
                wait_for_others(failing=True)
                raise
            board.post("answer", {"address": address, "name": name})
        session.open()
    except BaseException:
        session.close(failing=True) if session else disconnect(failing=True)
        raise
    return session


def _hello(settings: Settings) -> dict[str, Any]:
    options = {"url": settings.location.url, "read_only": settings.read_only, "schedule": repr(settings.schedule)}
    return options | {"host": socket.gethostname()}


def _greet(board: "_Board", settings: Settings, ranks: Sequence[int]) -> list[dict[str, Any]]:
    """Wait until `ranks` build a Checkpointer too. One that comes after another has given up gets its error."""
    board.post("hello", _hello(settings))
    advice = ". Every rank must build one. If some take longer, raise join_timeout_s"
    try:
        return board.collect("hello", ranks, settings.join_timeout_s, _BUILDING, advice)
    except CheckpointError as error:
        board.post("hello", {"error": str(error)})
        raise


def _check_agreement(hellos: list[dict[str, Any]], address: str | None) -> None:
    for option in ("url", "read_only", "schedule"):
        if ranks := [rank for rank, hello in enumerate(hellos) if hello[option] != hellos[0][option]]:
            raise CheckpointError(
                f"every rank must give the same {option}, but rank 0 gave {hellos[0][option]} and "
                f"{name_ranks(ranks)} {hellos[ranks[0]][option]}"
            )
    hosts = sorted({hello["host"] for hello in hellos})
    if address is None and len(hosts) > 1:
        raise CheckpointError(
            f"the ranks are on several hosts ({abbreviate(hosts)}) and there is no Ray cluster. Before launching, run "
            "`ray start --head` on one host and `ray start --address=HOST:6379` on each of the others"
        )


class _Board:
    """Messages by topic and rank, in the group's store. Each rank's nth board is the other ranks' nth."""

    def __init__(self) -> None:
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.group_timeout_s = float("inf")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CheckpointError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group. "
                "Call torch.distributed.init_process_group() before building the Checkpointer"
            )
        if self.world_size > 1:
            group, self._store = distributed_c10d._get_default_group(), distributed_c10d._get_default_store()
            options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
            self.group_timeout_s = min(
                (item._timeout.total_seconds() for item in options if item), default=float("inf")
            )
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
