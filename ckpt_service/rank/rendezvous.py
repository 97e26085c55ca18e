"""How the ranks of a process group agree on a cluster and a coordinator."""

import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ckpt_service.errors import CheckpointError, GoneError, name_ranks
from ckpt_service.protocol import MARGIN_S, Cluster, Host, Patience, Settings, Transport, names
from ckpt_service.protocol.messages import Caller
from ckpt_service.protocol.network import address_towards, host_identity
from ckpt_service.rank.board import Board, Group
from ckpt_service.rank.keeper_link import KeeperLink
from ckpt_service.rank.session import Session

# How long a rank that is failing waits for the others to close.
_FAILING_WAIT_S = 5.0
_BUILDING = "build a Checkpointer"


def open_session(transport: Transport, settings: Settings, group: Group = None) -> Session:
    """Start a job on the ranks of `group`. Rank 0 finds or starts the cluster, and each host's first rank its node."""
    board, session = Board(group), None
    others = range(1, board.world_size)
    hello = _hello(settings, board)

    def disconnect(failing: bool) -> None:
        transport.disconnect(_FAILING_WAIT_S if failing else settings.timeout_s)

    def join(coordinator: str) -> Session:
        joined = Session(transport, settings, Caller(0, board.rank, board.world_size), coordinator, None)
        joined.keeper = None if settings.read_only else KeeperLink(transport, settings, coordinator)
        joined.patience.group_timeout_s = board.group_timeout_s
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
    except BaseException as failure:
        board.post("failed", None)
        session.close(True, failure) if session else disconnect(failing=True)
        raise
    if board.rank == 0:
        board.post("answer", None)  # the store has no password, so the token does not stay in it
    return session


def _hello(settings: Settings, board: Board) -> dict[str, Any]:
    options = {"url": settings.location.url, "read_only": settings.read_only, "schedule": repr(settings.schedule)}
    ip = address_towards(board.store_host, socket.gethostname()) if board.rank else None
    return options | {"host": host_identity(), "ip": ip}


def _first_ranks(hosts: list[str]) -> dict[int, int]:
    """Give the first rank of each host, with the number of ranks there."""
    firsts = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
    return {firsts[host]: count for host, count in Counter(hosts).items()}


def _greet(board: Board, hello: dict[str, Any], settings: Settings, ranks: Sequence[int]) -> list[dict[str, Any]]:
    """Wait until `ranks` build a Checkpointer too. One that comes after another has given up gets its error."""
    board.post("hello", hello)
    advice = ". Every rank must build one. If some take longer, raise join_timeout_s"
    try:
        return board.collect("hello", ranks, Patience(settings, board.group_timeout_s).join_s(), _BUILDING, advice)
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
