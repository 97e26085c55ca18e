"""The sockets of gloo and the group's store: which interface they use, and cutting them, since they have no abort."""

import os
import socket
from collections.abc import Collection
from contextlib import suppress

import psutil


def interface_with(address: str) -> str | None:
    """Name the network interface that has `address`."""
    return next((name for name, own in psutil.net_if_addrs().items() if address in (one.address for one in own)), None)


def listening_ports() -> set[int]:
    return {one.laddr.port for one in psutil.Process().net_connections("tcp") if one.status == psutil.CONN_LISTEN}


def cut_connections_to(ports: Collection[int]) -> None:
    """Give an error to both ends of each connection that one of our `ports` has accepted."""
    for one in psutil.Process().net_connections("tcp"):
        if one.laddr.port in ports and one.status != psutil.CONN_LISTEN:
            # Without the flag, a default timeout would make the original non-blocking too.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with suppress(OSError), socket.socket(one.family, kind, 0, os.dup(one.fd)) as connection:
                if connection.getsockname()[:2] == one.laddr:  # the descriptor may have been used again since
                    connection.shutdown(socket.SHUT_RDWR)
