"""Handing a private cluster's token from rank 0 to the other ranks.

Anyone who reaches the process group's store can read it, so the token takes a connection of its own. Each rank makes a
secret, and posts only the digest of that. Rank 0 answers a caller who shows the secret behind one of the digests.
"""

import hashlib
import secrets
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ckpt_service.errors import CheckpointError, explain
from ckpt_service.protocol.network import listen_at

_SECRET_BYTES = 32
_MAX_TOKEN_BYTES = 1 << 16
# For a caller to show its secret, once it has connected.
_SHOWING_S = 30.0


class Applicant:
    """A rank that may need the token."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self.digest = _digest_of(self._secret)

    def fetch(self, host: str, port: int, timeout_s: float) -> str:
        try:
            with socket.create_connection((host, port), timeout_s) as connection, connection.makefile("rb") as reply:
                connection.sendall(self._secret)
                if token := reply.read(_MAX_TOKEN_BYTES):
                    return token.decode()
                raise ConnectionError("it was refused")
        except OSError as error:
            raise CheckpointError(
                f"cannot fetch the token of the job's Ray cluster from rank 0 at {host}:{port}: {explain(error)}. "
                "The job's hosts must reach each other on any port"
            ) from error


@contextmanager
def offering(token: str, digests: Iterable[str], host: str) -> Iterator[int]:
    """Serve the applicants with these `digests` at `host`. Gives the port."""
    allowed = set(digests)

    def answer(connection: socket.socket) -> None:
        connection.settimeout(_SHOWING_S)
        with suppress(OSError), connection, connection.makefile("rb") as request:
            if _digest_of(request.read(_SECRET_BYTES)) in allowed:
                connection.sendall(token.encode())

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    with listen_at(host) as listener:
        listener.settimeout(None)
        accepting = threading.Thread(target=accept, name="ckpt-handover", daemon=True)
        accepting.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.join()


def _digest_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()
