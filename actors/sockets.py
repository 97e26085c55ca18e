"""Waking this process's gloo collectives and store calls, which have no abort, by cutting their connections."""

import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress


def listening_ports() -> set[int]:
    return {port for port, is_listening, _ in _tcp_sockets() if is_listening}


def cut_connections_to(ports: Collection[int]) -> None:
    """Both ends of each connection that one of our `ports` has accepted get an error."""
    for port, is_listening, connection in _tcp_sockets():
        if port in ports and not is_listening:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _tcp_sockets() -> Iterator[tuple[int, bool, socket.socket]]:
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            descriptor = os.dup(int(name))
        except OSError:
            continue
        try:
            # Without the flag, a default timeout would make the original non-blocking too.
            found = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
        except OSError:
            os.close(descriptor)
            continue
        with found:
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                yield found.getsockname()[1], bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)), found
