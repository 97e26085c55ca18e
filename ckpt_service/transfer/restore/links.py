"""The connections over which a restore's bytes pass from one replica to the next.

Bytes go only to an address that the coordinator has given, and are taken only from a rank that knows the receiver's
secret. No failure here is an error: a rank that gets nothing reads for itself.
"""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress

from ckpt_service.protocol.messages.restoring import Inlet
from ckpt_service.protocol.network import listen_at

# All ranks link up at once, just after a barrier.
LINKING_S = 10.0
# A replica may be this far behind, or wait this long for storage, before the next one gives it up.
SILENCE_S = 30.0
_SECRET_BYTES = 32
_HELLO = struct.Struct(f"<{_SECRET_BYTES}sQI")  # the receiver's secret, and the name of the link
_HEADER = struct.Struct("<QQ")  # the label of what follows, and its digest

# The number of a ring, and that of one of its threads.
LinkName = tuple[int, int]


class Link:
    """One thread's place in a ring. One thread receives, and another sends."""

    def __init__(self) -> None:
        self.incoming: socket.socket | None = None
        self.outgoing: socket.socket | None = None

    def send(self, label: int, digest: int, data: memoryview) -> None:
        if connection := self.outgoing:
            try:
                connection.sendall(_HEADER.pack(label, digest), socket.MSG_NOSIGNAL)
                connection.sendall(data, socket.MSG_NOSIGNAL)
            except OSError:
                self.outgoing = None
                _close(connection)

    def receive(self, label: int, into: memoryview) -> int | None:
        """Fill `into` with what has this label, and return its digest. After any failure it returns None for good."""
        if connection := self.incoming:
            with suppress(OSError):
                found, digest = _HEADER.unpack(_read(connection, _HEADER.size))
                if found == label:
                    _read_into(connection, into)
                    return digest
            self.incoming = None
            _close(connection)
        return None

    def end(self) -> None:
        """End the waits of both neighbours, and of this rank's threads. Any thread may call it."""
        for connection in filter(None, (self.incoming, self.outgoing)):
            _end(connection)

    def close(self) -> None:
        """Call it when no thread uses the link any more. What was sent still arrives."""
        for connection in filter(None, (self.incoming, self.outgoing)):
            _close(connection)


Links = Mapping[LinkName, Link]


class Listener:
    """Where the replicas before this rank reach it. Raises OSError if it cannot listen at `host`."""

    def __init__(self, host: str) -> None:
        self._socket = listen_at(host)
        self.inlet = Inlet(host, self._socket.getsockname()[1], secrets.token_bytes(_SECRET_BYTES))

    def link_up(self, successors: Mapping[LinkName, Inlet]) -> Links:
        """Connect to the next rank of each link, and wait for the one before. A link may lack either of them."""
        links = {name: Link() for name in successors}
        deadline = time.monotonic() + LINKING_S
        for name, inlet in successors.items():
            with suppress(OSError):
                connection = socket.create_connection((inlet.host, inlet.port), _left_s(deadline))
                links[name].outgoing = connection
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _bound_waits(connection)
                connection.sendall(_HELLO.pack(inlet.secret, *name), socket.MSG_NOSIGNAL)
        awaited = dict(links)
        with suppress(OSError):
            while awaited:
                self._socket.settimeout(_left_s(deadline))
                self._admit(self._socket.accept()[0], awaited, deadline)
        return links

    def close(self) -> None:
        _close(self._socket)

    def _admit(self, connection: socket.socket, awaited: dict[LinkName, Link], deadline: float) -> None:
        with suppress(OSError):
            connection.settimeout(_left_s(deadline))
            secret, ring, thread = _HELLO.unpack(_read(connection, _HELLO.size))
            if hmac.compare_digest(secret, self.inlet.secret) and (ring, thread) in awaited:
                _bound_waits(connection)
                awaited.pop((ring, thread)).incoming = connection
                return
        connection.close()


def _left_s(deadline: float) -> float:
    """Past the deadline, there is still time for what needs no wait."""
    return max(deadline - time.monotonic(), 0.001)


def _bound_waits(connection: socket.socket) -> None:
    """Leave the timeouts to the kernel. With Python's own, each few packets would take the GIL anew."""
    connection.setblocking(True)
    timeout = struct.pack("ll", *divmod(round(SILENCE_S * 1e6), 1_000_000))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)


def _read(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    _read_into(connection, memoryview(data))
    return data


def _read_into(connection: socket.socket, into: memoryview) -> None:
    while len(into):
        if not (count := connection.recv_into(into, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other rank has closed the connection")
        into = into[count:]


def _end(connection: socket.socket) -> None:
    """Closing would not do, since a fork of this process, such as a loader's worker, may hold it open."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _close(connection: socket.socket) -> None:
    _end(connection)
    connection.close()
