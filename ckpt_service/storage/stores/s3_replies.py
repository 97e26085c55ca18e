"""Reading the body of a reply from S3 straight into a buffer of ours."""

import ssl
from collections.abc import Mapping
from http.client import HTTPResponse
from typing import Any, Self

_CHUNK_BYTES = 1 << 20


class ReplyBody:
    """Reads beneath botocore's and urllib3's wrappers, whose `readinto` makes bytes and copies them.

    Neither offers the response of `http.client` under a public name. Leaving the `with` gives the connection back.
    """

    def __init__(self, reply: Mapping[str, Any]) -> None:
        self._stream = reply["Body"]._raw_stream
        self._response: HTTPResponse = self._stream._fp
        self._socket = getattr(self._stream.connection, "sock", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._response.isclosed() or self._response.length:
            self._stream.close()  # the connection is of no more use
        self._stream.release_conn()

    def read_all(self, max_bytes: int) -> bytes | None:
        """Returns None if there is more than `max_bytes`."""
        response = self._response
        if response.length is not None:
            if response.length > max_bytes:
                return None
            return response.read()
        chunks = []
        nbytes = 0
        while chunk := response.read(_CHUNK_BYTES):
            chunks.append(chunk)
            nbytes += len(chunk)
            if nbytes > max_bytes:
                return None
        return b"".join(chunks)

    def read_into(self, into: memoryview) -> int:
        """Fill `into`, unless the body ends first. Returns the bytes that were read."""
        response = self._response
        is_tls = isinstance(self._socket, ssl.SSLSocket)
        if not is_tls or response.isclosed() or response.length is None or response.length < len(into):
            return response.readinto(into)
        buffered = response.readinto(into[: len(response.peek())])
        count = _read_records(self._socket, into[buffered:])
        response.length -= count
        if not response.length:
            response.close()
        return buffered + count

    def finish(self) -> None:
        """Read the closing chunk, if there is one. Only then can the connection be used again."""
        if self._response.chunked:
            self._response.read(1)


def _read_records(socket: Any, into: memoryview) -> int:
    """TLS gives 16 KiB a call, and each takes the GIL. So this leaves out the file objects around the socket."""
    read = socket.read
    wanted = len(into)
    filled = 0
    while filled < wanted and (count := read(wanted - filled, into[filled:])):
        filled += count
    return filled
