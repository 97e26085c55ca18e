"""Requests to S3, on the calling thread, with our own retries and deadlines.

The options are those of s3fs, and botocore makes the requests. s3fs's own calls move all of a process's bytes through
one event loop, copy them, retry without rewinding the body (which stores an empty object), and can hang for good.
"""

import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from botocore import UNSIGNED, exceptions as boto
from botocore.config import Config
from botocore.session import Session
from fsspec.asyn import sync
from s3fs import S3FileSystem

from ckpt_service.errors import CheckpointError, MissingError, StorageError, explain
from ckpt_service.storage.stores.store import THREADS, Bytes, SeekableReader

T = TypeVar("T")

# An attempt is dropped once it has moved no byte for this long.
_STALL_S = 30.0
# An endpoint that has never answered is more likely mistyped than down.
_FIRST_CONTACT_S = 8.0
_RENEW_EVERY_S = 1.0
# Each part of an upload has only as long to leave as a connection has to open, so parts grow only on a fast link.
_SEND_BYTES = 128 << 10
_MAX_SEND_BYTES = 8 << 20
_QUICK_S = 0.1
_KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"

# The last ones come with a 400, from S3 itself or from the KMS behind it. So do those that speak of throttling.
_PASSING_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "XAmzContentChecksumMismatch", "IncompleteBody"}
_PASSING_CODES |= {"RequestLimitExceeded", "TooManyRequestsException", "PriorRequestNotComplete"}
_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
# The reply to a HEAD has only its status.
_STALE_CODES = {
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
    "TokenRefreshRequired",
    "InvalidAccessKeyId",
    "400",
    "403",
}
_NO_CREDENTIALS = (boto.NoCredentialsError, boto.PartialCredentialsError)
_LASTING = (*_NO_CREDENTIALS, boto.ParamValidationError)
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist; create it, or correct the URL",
    "InvalidAccessKeyId": "the credentials were refused: the access key is unknown",
    "SignatureDoesNotMatch": "the credentials were refused: the secret key is wrong",
    "ExpiredToken": "the credentials have expired; use a role or a credentials file, which can be renewed",
    "AccessDenied": "access was denied; check the credentials and their policy",
}
# Drawing from the global generator would change the training's random stream.
_jitter = random.SystemRandom()


class Body(SeekableReader):
    """A seekable view of an upload: the client refuses a bare memoryview, and bytes would be a copy."""

    def __init__(self, data: Bytes) -> None:
        super().__init__(len(data))
        self._data = memoryview(data)
        self._part_bytes = _SEND_BYTES
        self._read_at = time.monotonic()

    def read(self, size: int = -1) -> memoryview:
        before = self._read_at
        self._read_at = time.monotonic()
        is_quick = self._read_at < before + _QUICK_S
        if is_quick:
            self._part_bytes = min(2 * self._part_bytes, _MAX_SEND_BYTES)
        else:
            self._part_bytes = _SEND_BYTES
        if size < 0:
            chunk = self._data[self.at :]
        else:
            chunk = self._data[self.at : self.at + max(size, self._part_bytes)]
        self.at += len(chunk)
        return chunk


class Client:
    """Passing faults are retried for `patience_s`, once the endpoint `is_known` to work."""

    def __init__(self, options: Mapping[str, Any], patience_s: float, redact: Callable[[str], str]) -> None:
        self._fs = S3FileSystem(**{**options, "skip_instance_cache": True})
        self._extras = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}
        self._patience_s = patience_s
        self._redact = redact
        self._stall_s = min(_STALL_S, patience_s / 4)
        self._renewing = threading.Lock()
        self._has_answered = False
        self._has_served = False
        self.is_known = False
        self._lacks_credentials = False
        self._connect()

    def call(self, method: str, quiet_s: float = 0, /, **fields: Any) -> Any:
        """Try a request once. The server may work on it for `quiet_s` without sending a byte."""
        if quiet_s:
            client = _client_of(self._fs, quiet_s)
        else:
            client = self._client
        accepted = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method]).input_shape
        extras = {name: value for name, value in self._extras.items() if name in accepted.members}
        if "Body" in fields:
            fields["Body"] = Body(fields["Body"])
        return getattr(client, method)(**extras | fields)

    def request(self, action: str, path: str, method: str, **fields: Any) -> Any:
        return self.retry(action, path, lambda: self.call(method, **fields))

    def retry(self, action: str, path: str, attempt: Callable[[], T]) -> T:
        failed_at = None
        pause_s = 0.05
        if self._lacks_credentials:
            self._reconnect(0)
        while True:
            is_there = self._has_answered or self.is_known
            if is_there:
                patience_s = self._patience_s
            else:
                patience_s = min(self._patience_s, _FIRST_CONTACT_S)
            began = time.monotonic()
            try:
                result = attempt()
            except CheckpointError:
                raise
            except Exception as error:  # transport errors share no base class
                self._has_answered |= isinstance(error, boto.ClientError)
                self._lacks_credentials = isinstance(error, _NO_CREDENTIALS)
                if _is_missing(error):
                    raise MissingError(f"s3://{path} is missing") from None
                cause = self._redact(f"{self._client.meta.endpoint_url}: {_explain(error)}")
                failure = f"cannot {action} s3://{path} at {cause}"
                is_garbled = self._has_served and _code(error) == "404"
                if not (is_garbled or _is_passing(error) or self._renew_credentials(error)):
                    raise StorageError(failure) from None
                if failed_at is None:
                    failed_at = time.monotonic() if is_there else began
                if time.monotonic() + pause_s - failed_at > patience_s:
                    raise StorageError(f"{failure} (tried for {time.monotonic() - failed_at:.0f} s)") from None
                time.sleep(pause_s * _jitter.uniform(0.5, 1))
                pause_s = min(2 * pause_s, 4.0, patience_s / 8)
            else:
                self._has_answered = True
                self._has_served = True
                self._lacks_credentials = False
                return result

    def _connect(self) -> None:
        self._client = _client_of(self._fs, self._stall_s)
        self._connected_at = time.monotonic()

    def _renew_credentials(self, error: Exception) -> bool:
        """Read the credentials again, which a client does only once. False if there can be no newer ones."""
        is_fixed = self._fs.key or self._fs.anon
        is_stale = _code(error) in _STALE_CODES or isinstance(error, _NO_CREDENTIALS)
        if not is_stale or is_fixed or not (self._has_served or self.is_known):
            return False
        self._reconnect(_RENEW_EVERY_S)
        return True

    def _reconnect(self, after_s: float) -> None:
        # A file that is half rewritten is read again next time.
        with self._renewing, suppress(boto.BotoCoreError):
            if time.monotonic() > self._connected_at + after_s:
                self._connect()


def _client_of(fs: S3FileSystem, stall_s: float) -> Any:
    """Make a blocking client that is configured as the one of `fs` would be."""
    given = {name: value for name, value in fs.config_kwargs.items() if name in Config.OPTION_DEFAULTS}
    config = {
        "max_pool_connections": 2 * THREADS,
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        "connect_timeout": min(stall_s, _FIRST_CONTACT_S),
        **given,
        "read_timeout": stall_s,
        "retries": {"total_max_attempts": 1},
        "s3": {"payload_signing_enabled": False, **given.get("s3", {})},
    }
    if fs.anon:
        config["signature_version"] = UNSIGNED
    session = Session(**fs.kwargs)
    keys = (fs.key, fs.secret, fs.token)
    region = None
    if fs.session:
        session = Session(profile=fs.session.profile)
        region = fs.session.get_config_variable("region")
        if not (fs.key or fs.anon):
            keys = sync(fs.loop, _keys_of, fs.session)
    arguments = {"endpoint_url": fs.endpoint_url, "use_ssl": fs.use_ssl, **dict(zip(_KEYS, keys, strict=True))}
    arguments["region_name"] = given.get("region_name", region)
    return session.create_client("s3", config=Config(**config), **arguments | fs.client_kwargs)


async def _keys_of(session: Any) -> tuple[str | None, ...]:
    credentials = await session.get_credentials()
    if credentials:
        return tuple(await credentials.get_frozen_credentials())[:3]
    return None, None, None


def status_of(error: Exception) -> int | None:
    if not isinstance(error, boto.ClientError):
        return None
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def is_refusal_of_form(error: Exception) -> bool:
    """Whether the server may have refused a request for one of its headers, and would take it without."""
    is_of_credentials = _code(error) in _STALE_CODES - {"400"}
    is_of_content = _code(error) == "InvalidDigest"
    return status_of(error) in (400, 501) and not (_is_passing(error) or is_of_credentials or is_of_content)


def _code(error: Exception) -> str:
    if not isinstance(error, boto.ClientError):
        return ""
    return error.response.get("Error", {}).get("Code", "")


def _is_missing(error: Exception) -> bool:
    """Recognise a missing object. A bare 404 to anything but a HEAD comes from a gateway, and says nothing."""
    is_head = isinstance(error, boto.ClientError) and error.operation_name == "HeadObject"
    return _code(error) == "NoSuchKey" or (is_head and status_of(error) == 404)


def _is_passing(error: Exception) -> bool:
    if isinstance(error, boto.ClientError):
        return status_of(error) in _PASSING_STATUSES or _code(error) in _PASSING_CODES or "Throttl" in _code(error)
    return not isinstance(error, _LASTING)


def _explain(error: Exception) -> str:
    if isinstance(error, boto.NoCredentialsError):
        return "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass storage_options"
    if _code(error) in _ADVICE:
        return f"{_ADVICE[_code(error)]} ({_code(error)})"
    # The client says only that it could not connect, even if this process has no descriptor left.
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    if isinstance(cause, TimeoutError) and not isinstance(error, boto.ConnectTimeoutError):
        return "no byte moved for too long"
    text = f"{type(error).__name__}: {error}"
    if cause is not error and isinstance(cause, OSError):
        return f"{text}: {explain(cause)}"
    return text
