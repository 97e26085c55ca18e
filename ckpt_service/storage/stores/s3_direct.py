"""Plain GETs and PUTs on the calling thread, straight between a socket and the caller's memory.

The S3 client moves all of a process's bytes through one event loop. Here it only builds one request of each kind,
which is kept as a template and signed again for each key. Whatever does not simply succeed is left to the client.
"""

import http.client
import math
import os
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from botocore import UNSIGNED
from botocore.awsrequest import AWSRequest
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from ckpt_service.storage.stores.store import Bytes

T = TypeVar("T")

# Credentials are refreshed minutes before they expire, and servers keep an idle connection for 20 s or more.
_TEMPLATE_S = 30.0
_IDLE_S = 5.0
_SEND_BYTES = 2 << 20
_KEY = "template"
_OPERATIONS = {"GET": "get_object", "PUT": "put_object"}
_PER_REQUEST = ("expect", "content-length", "x-amz-checksum-crc32", "amz-sdk-")
_wants_template: ContextVar[bool] = ContextVar("wants_template", default=False)


class _Template(NamedTuple):
    prefix: str  # of the URL, up to the key
    headers: dict[str, str]
    context: dict[str, Any]
    auth: Any


class _Built(Exception):
    """Ends a request of the client's before it is sent."""


class Direct:
    """Each method returns None if the client has to make the request. `run` makes a call of the client's."""

    def __init__(self, client: Any, run: Callable[..., Any], verify: bool | str | None, stall_s: float) -> None:
        self._client, self._run, self._verify, self._stall_s = client, run, verify, stall_s
        self._lock = threading.Lock()
        self._templates: dict[tuple[str, str], tuple[float, _Template | None]] = {}
        self._idle: dict[str, deque[tuple[float, http.client.HTTPConnection]]] = {}
        self._tls: ssl.SSLContext | None = None
        for operation in ("GetObject", "PutObject"):
            client.meta.events.register_last(f"before-sign.s3.{operation}", _stop_for_template)

    def put(self, path: str, data: Bytes, headers: Mapping[str, str]) -> bool | None:
        def end(reply: http.client.HTTPResponse, _: socket.socket | None) -> bool:
            return reply.status == 200 and not reply.read()

        return self._request("PUT", path, {**headers, "Content-Length": str(len(data))}, memoryview(data), end)

    def get(self, path: str, max_bytes: int) -> bytes | None:
        def read(reply: http.client.HTTPResponse, _: socket.socket | None) -> bytes | None:
            return reply.read() if reply.status == 200 and 0 < (reply.length or 0) <= max_bytes else None

        return self._request("GET", path, {}, None, read)

    def read_into(self, path: str, offset: int, into: memoryview) -> int | None:
        def fill(reply: http.client.HTTPResponse, sock: socket.socket | None) -> int:
            if reply.status != 206 or reply.length != len(into):
                return 0
            count = self._receive(reply, sock, into) if type(sock) is socket.socket else reply.readinto(into)
            return count if count == len(into) else 0

        return self._request("GET", path, {"Range": f"bytes={offset}-{offset + len(into) - 1}"}, None, fill)

    def _receive(self, reply: http.client.HTTPResponse, sock: socket.socket, into: memoryview) -> int:
        """Have the kernel fill `into` in one call. Python would take the GIL twice for each burst of packets."""
        filled = reply.readinto(into[: len(reply.peek())])
        # A socket that Python times is non-blocking, and so ignores MSG_WAITALL.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", math.ceil(self._stall_s), 0))
        sock.settimeout(None)
        while filled < len(into) and (count := sock.recv_into(into[filled:], 0, socket.MSG_WAITALL)):
            filled += count
        sock.settimeout(self._stall_s)
        reply.close()
        return filled

    def _request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: memoryview | None,
        use: Callable[[http.client.HTTPResponse, socket.socket | None], T],
    ) -> T | None:
        bucket, _, key = path.partition("/")
        template = self._template(method, bucket) if key else None
        if template is None:
            return None
        request = AWSRequest(method, template.prefix + quote(key, safe="/~"), {**template.headers, **headers})
        request.context = dict(template.context)
        if template.auth:
            template.auth.add_auth(request)
        url, connection, status = urlsplit(request.url), None, 0
        try:
            connection = self._connection(url.scheme, url.netloc)
            connection.request(method, url.path, headers=dict(request.headers.items()))
            # The timeout of a socket bounds a whole call to send.
            for start in range(0, len(body), _SEND_BYTES) if body else ():
                connection.send(body[start : start + _SEND_BYTES])  # type: ignore[index]
            reply = connection.getresponse()
            status, result = reply.status, use(reply, connection.sock)
            if result:
                self._idle[url.netloc].append((time.monotonic(), connection))
                return result
        except (OSError, http.client.HTTPException):
            pass
        if connection:
            connection.close()
        if status in (301, 307, 400, 403):  # the client will learn of another region, or get new credentials
            self._templates.pop((method, bucket), None)
        return None

    def _template(self, method: str, bucket: str) -> _Template | None:
        with self._lock:
            made_at, template = self._templates.get((method, bucket), (-_TEMPLATE_S, None))
            if time.monotonic() >= made_at + _TEMPLATE_S:
                template = self._build(method, bucket)
                self._templates[method, bucket] = time.monotonic(), template
            return template

    def _build(self, method: str, bucket: str) -> _Template | None:
        async def build(call: Callable[..., Awaitable[Any]]) -> _Template | None:
            _wants_template.set(True)
            body = {"Body": b"", "ChecksumCRC32": "AAAAAA=="} if method == "PUT" else {}
            try:
                await call(_OPERATIONS[method], Bucket=bucket, Key=_KEY, **body)
            except _Built as built:
                return built.args[0]
            return None

        config = self._client.meta.config
        with suppress(Exception):  # the client will meet the same, and explain it
            template = self._run(build)
            if template and not (config.proxies or config.client_cert or get_environ_proxies(template.prefix)):
                return template
        return None

    def _connection(self, scheme: str, host: str) -> http.client.HTTPConnection:
        idle = self._idle.setdefault(host, deque())
        with suppress(IndexError):
            while True:
                since, connection = idle.pop()
                if connection.sock and time.monotonic() < since + _IDLE_S:
                    return connection
                connection.close()
        if scheme == "http":
            return http.client.HTTPConnection(host, timeout=self._stall_s)
        self._tls = self._tls or _tls_context(self._verify)
        return http.client.HTTPSConnection(host, timeout=self._stall_s, context=self._tls)


async def _stop_for_template(
    request: AWSRequest, request_signer: Any, signing_name: str, region_name: str, signature_version: Any, **_: Any
) -> None:
    if not _wants_template.get():
        return
    signing, auth = request.context.get("signing", {}), None
    is_plain = signature_version in (UNSIGNED, "v4", "s3v4") and not signing.get("request_credentials")
    if not (is_plain and request.url.endswith(f"/{_KEY}")):
        raise _Built(None)
    if signature_version is not UNSIGNED:
        names = signing.get("signing_name") or signing_name, signing.get("region") or region_name
        auth = await request_signer.get_auth_instance(*names, signature_version)
        if auth.credentials is None:
            raise _Built(None)
    headers = {name: value for name, value in request.headers.items() if not name.lower().startswith(_PER_REQUEST)}
    raise _Built(_Template(request.url.removesuffix(_KEY), headers, dict(request.context), auth))


def _tls_context(verify: bool | str | None) -> ssl.SSLContext:
    if verify is None:
        verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
    context = ssl.create_default_context(cafile=get_cert_path(verify) if verify else None)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
