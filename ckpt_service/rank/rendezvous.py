"""How the ranks of a process group agree on a cluster and a coordinator: through the group's store.

That takes no collective, so a rank that stays away gives an error that names it, and no hang. This touches the
private interface of torch's process groups.
"""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ckpt_service.errors import CheckpointError, GoneError, name_ranks
from ckpt_service.protocol import MARGIN_S, Cluster, Host, Settings, Transport, names
from ckpt_service.protocol.messages import Caller
from ckpt_service.protocol.network import address_towards, host_identity
from ckpt_service.rank.keeper_link import KeeperLink
from ckpt_service.rank.session import Session

# How long a rank that is failing waits for the others to close.
_FAILING_WAIT_S = 5.0
_BUILDING = "build a Checkpointer"


def group_size(group: dist.ProcessGroup | None) -> int:
    """Count the ranks of `group`, or of the default one. Raises unless this process is one of them."""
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


def open_session(transport: Transport, settings: Settings, group: dist.ProcessGroup | None = None) -> Session:
    """Start a job on the ranks of `group`. Rank 0 finds or starts the cluster, and each host's first rank its node."""
    board, session = _Board(group), None
    settings, others = settings.within(board.group_timeout_s), range(1, board.world_size)
    hello = _hello(settings, board)

    def disconnect(failing: bool) -> None:
        transport.disconnect(_FAILING_WAIT_S if failing else settings.timeout_s)

    def join(coordinator: str) -> Session:
        joined = Session(transport, settings, Caller(0, board.rank, board.world_size), coordinator, None)
        joined.keeper = None if settings.read_only else KeeperLink(transport, settings, coordinator)
        joined.after_close = disconnect
        return joined

    def host(ranks: int, **more: Any) -> Host:
        """Say what a rank does that is the first of `ranks` on its host. The others have 0."""
        url = settings.location.url if ranks and not settings.read_only else None
        return Host(url, starts_node=ranks > 0, ranks=ranks, signals=settings.signals, **more)

    try:
        if board.rank:
            _greet(board, hello, settings, [0])
            (answer,) = board.collect("answer", [0], settings.timeout_s + MARGIN_S, _BUILDING)
            transport.connect(Cluster(*answer["cluster"]), host(answer["firsts"].get(str(board.rank), 0)))
            try:
                transport.find(answer["name"])
            except GoneError:
                raise CheckpointError(
                    "the coordinator is not on this process's Ray cluster: all ranks must use one"
                ) from None
            session = join(answer["name"])
        else:
            try:
                _check_agreement(hellos := [hello, *_greet(board, hello, settings, others)])
                firsts = _first_ranks([item["host"] for item in hellos])
                ip = address_towards(*(hellos[rank]["ip"] for rank in firsts if rank)) if len(firsts) > 1 else None
                cluster = transport.connect(None, host(firsts[0], has_peers=len(firsts) > 1, ip=ip))
                session = join(name := names.new_coordinator(settings))
            except CheckpointError as error:
                board.post("answer", {"error": str(error)})
                with suppress(CheckpointError):
                    board.collect("failed", others, _FAILING_WAIT_S, "fail")  # this rank holds the store
                raise
            board.post("answer", {"cluster": cluster, "name": name, "firsts": firsts})
        session.open()
    except BaseException:
        board.post("failed", None)
        session.close(failing=True) if session else disconnect(failing=True)
        raise
    if board.rank == 0:
        board.post("answer", None)  # the store has no password, so the token does not stay in it
    return session


def _hello(settings: Settings, board: "_Board") -> dict[str, Any]:
    options = {"url": settings.location.url, "read_only": settings.read_only, "schedule": repr(settings.schedule)}
    ip = address_towards(board.store_host, socket.gethostname()) if board.rank else None
    return options | {"host": host_identity(), "ip": ip}


def _first_ranks(hosts: list[str]) -> dict[int, int]:
    """Give the first rank of each host, with the number of ranks there."""
    firsts = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
    return {firsts[host]: count for host, count in Counter(hosts).items()}


def _greet(board: "_Board", hello: dict[str, Any], settings: Settings, ranks: Sequence[int]) -> list[dict[str, Any]]:
    """Wait until `ranks` build a Checkpointer too. One that comes after another has given up gets its error."""
    board.post("hello", hello)
    advice = ". Every rank must build one. If some take longer, raise join_timeout_s"
    try:
        return board.collect("hello", ranks, settings.join_timeout_s, _BUILDING, advice)
    except CheckpointError as error:
        board.post("hello", {"error": str(error)})
        raise


def _check_agreement(hellos: list[dict[str, Any]]) -> None:
    for option in ("url", "read_only", "schedule"):
        if ranks := [rank for rank, hello in enumerate(hellos) if hello[option] != hellos[0][option]]:
            raise CheckpointError(
                f"every rank must give the same {option}, but rank 0 gave {hellos[0][option]} and "
                f"{name_ranks(ranks)} {hellos[ranks[0]][option]}"
            )


class _Board:
    """Messages by topic and rank, in the group's store. Each rank's nth board is the other ranks' nth."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.world_size = group_size(group)
        self.rank = dist.get_rank(group) if self.world_size > 1 else 0
        self.group_timeout_s = float("inf")
        self.store_host: str | None = None
        if self.world_size > 1:
            group = group or distributed_c10d._get_default_group()
            inner = self._store = distributed_c10d._get_process_group_store(group)
            while isinstance(inner, dist.PrefixStore):
                inner = inner.underlying_store
            self.store_host = inner.host if isinstance(inner, dist.TCPStore) else None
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
