"""The sockets of gloo and the group's store: which interface they use, and cutting them, since they have no abort.

This touches the private interface of torch's process groups.
"""

import functools
import inspect
import os
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import psutil
from torch.distributed import distributed_c10d

Address = tuple[str, int]


def interface_with(address: str) -> str | None:
    """Name the network interface that has `address`."""
    return next((name for name, own in psutil.net_if_addrs().items() if address in (one.address for one in own)), None)


class GlooListeners:
    """Notes where this process's gloo groups listen. Gloo does not tell, so it looks while torch makes each."""

    def __init__(self) -> None:
        self._known: frozenset[Address] = frozenset()
        self._others: set[Address] | None = None  # while a group is being made
        make = distributed_c10d._new_process_group_helper

        @functools.wraps(make)
        def make_and_look(*args: Any, **options: Any) -> Any:
            if inspect.signature(make).bind(*args, **options).arguments["backend"] != "nccl":
                self._others = _listening()
            try:
                return make(*args, **options)
            finally:
                self._known = self.addresses
                self._others = None

        distributed_c10d._new_process_group_helper = make_and_look

    @property
    def addresses(self) -> frozenset[Address]:
        others = self._others
        if others is None:
            return self._known
        return self._known | (_listening() - others)

    def forget(self) -> None:
        self._known = frozenset()


def cut_connections_to(servers: Collection[Address]) -> None:
    """Fail each connection that this process has made to one of `servers`, or has accepted as one of them.

    Each end must cut its own, since the other may be on a host that has gone silent.
    """
    for one in psutil.Process().net_connections("tcp"):
        if one.raddr and (_plain(one.laddr) in servers or _plain(one.raddr) in servers):
            # Without the flag, a default timeout would make the original non-blocking too.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with suppress(OSError), socket.socket(one.family, kind, 0, os.dup(one.fd)) as connection:
                if connection.getsockname()[:2] == one.laddr:  # the descriptor may have been used again since
                    connection.shutdown(socket.SHUT_RDWR)


def _listening() -> set[Address]:
    return {_plain(one.laddr) for one in psutil.Process().net_connections("tcp") if one.status == psutil.CONN_LISTEN}


def _plain(address: Address) -> Address:
    """Undo the mapping of an IPv4 address into IPv6, which the store uses."""
    return address[0].removeprefix("::ffff:"), address[1]
