"""The sockets of gloo and the group's store: which interface they use, and cutting them, since they have no abort."""

import fcntl
import os
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress


def interface_with(address: str) -> str | None:
    """The network interface that has an IPv4 `address`."""
    get_address = 0x8915  # SIOCGIFADDR
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, get_address, struct.pack("256s", name.encode()))
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    return None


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
