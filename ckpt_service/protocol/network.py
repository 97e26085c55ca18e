"""Addresses of hosts, and whether they answer. A host's kernel answers a connection however busy its processes are."""

import ipaddress
import os
import socket
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

LOOPBACK = "127.0.0.1"


class Reply(Enum):
    ACCEPTED = auto()
    REFUSED = auto()  # the host is there, and the server is not
    SILENT = auto()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def listen_at(host: str) -> socket.socket:
    """Listen at that address alone, on a port that the system chooses."""
    if ":" in host:
        family = socket.AF_INET6
    else:
        family = socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def probe(address: str, timeout_s: float = 5) -> Reply:
    """Try to connect to "host:port"."""
    try:
        socket.create_connection(split_address(address), timeout_s).close()
    except (ConnectionError, ValueError):
        return Reply.REFUSED
    except OSError:
        return Reply.SILENT
    return Reply.ACCEPTED


def answers(address: str, timeout_s: float = 5) -> bool:
    return probe(address, timeout_s) is Reply.ACCEPTED


def address_towards(*hosts: str | None) -> str | None:
    """Find this host's address on the route to the first of `hosts` that is beyond loopback. No packet is sent."""
    for host in filter(None, hosts):
        with suppress(OSError):
            family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
            with socket.socket(family, kind) as route:
                route.connect(target)
                own = route.getsockname()[0]
                if not ipaddress.ip_address(own).is_loopback:
                    return own
    return None


def host_identity() -> str:
    """Name this host or container. Processes with the same identity see each other's ids, and so can share memory."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
