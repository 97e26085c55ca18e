"""Ports for servers that are told which to use, and bind it only seconds later."""

import socket
from contextlib import suppress
from pathlib import Path

_FIRST = 20000  # Ray gives the ports below to its workers
_claims = []


def automatic_ports():
    """Those that the kernel gives to a connection, or to a server that asks for any."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return range(low, high + 1)


def free_port():
    """One that neither the kernel nor another process of the tests will hand out while this one lives."""
    automatic = automatic_ports()
    for port in (port for port in range(_FIRST, 1 << 16) if port not in automatic):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as claim, socket.socket() as probe:
            claim.bind(f"\0ckpt-service-tests-{port}")
            probe.bind(("", port))
            _claims.append(claim.dup())
            return port
    raise RuntimeError("no port is free outside net.ipv4.ip_local_port_range")
