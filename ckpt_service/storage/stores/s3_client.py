"""Requests to S3, with our own retries and deadlines.

s3fs supplies the configured client, and we make the requests: its own calls copy the data, retry
without rewinding the body (which stores an empty object), and can hang for good on a stalled peer.
"""

import asyncio
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from botocore import exceptions as boto
from s3fs import S3FileSystem

from ckpt_service.errors import CheckpointError, MissingError, StorageError, explain
from ckpt_service.storage.stores.s3_direct import Direct
from ckpt_service.storage.stores.store import THREADS, Bytes, SeekableReader

T = TypeVar("T")

# An attempt is dropped once it has moved no byte for this long.
_STALL_S = 30.0
# An endpoint that has never answered is more likely mistyped than down.
_FIRST_CONTACT_S = 8.0
_RENEW_EVERY_S = 1.0
_SEND_BYTES = 1 << 20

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


class Activity:
    """When an attempt last moved a byte."""

    def __init__(self) -> None:
        self.at = time.monotonic()

    def mark(self, quiet_s: float = 0) -> None:
        """Note that a byte has moved, and that the server may now work for `quiet_s` without sending any."""
        self.at = time.monotonic() + quiet_s


class Body(SeekableReader):
    """A seekable view of an upload: the client refuses a bare memoryview, and bytes would be a copy."""

    def __init__(self, data: Bytes, activity: Activity) -> None:
        super().__init__(len(data))
        self._data, self._activity = memoryview(data), activity

    def read(self, size: int = -1) -> memoryview:
        # The client asks for little at a time, and goes through a thread pool for each part.
        chunk = self._data[self.at :] if size < 0 else self._data[self.at : self.at + max(size, _SEND_BYTES)]
        self.at += len(chunk)
        self._activity.mark()
        return chunk


class Client:
    """Passing faults are retried for `patience_s`, once the endpoint `is_known` to work."""

    def __init__(self, options: Mapping[str, Any], patience_s: float, redact: Callable[[str], str]) -> None:
        given = options.get("config_kwargs") or {}
        config = {
            "max_pool_connections": 2 * THREADS,
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "read_timeout": None,
            **given,
            "retries": {"total_max_attempts": 1},
            "s3": {"payload_signing_enabled": False, **given.get("s3", {})},
        }
        self._options = {**options, "config_kwargs": config, "skip_instance_cache": True}
        self._patience_s, self._redact = patience_s, redact
        self._stall_s = min(_STALL_S, patience_s / 4)
        self._renewing = threading.Lock()
        self._has_answered = self._has_served = self.is_known = self._lacks_credentials = False
        self._connect()

    async def call(self, method: str, **fields: Any) -> Any:
        client = self._client
        accepted = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method]).input_shape
        extras = {name: value for name, value in self._extras.items() if name in accepted.members}
        return await getattr(client, method)(**{**extras, **fields})

    def request(self, action: str, path: str, method: str, **fields: Any) -> Any:
        def attempt(activity: Activity) -> Awaitable[Any]:
            return self.call(method, **fields | ({"Body": Body(fields["Body"], activity)} if "Body" in fields else {}))

        return self.retry(action, path, attempt)

    def retry(
        self,
        action: str,
        path: str,
        attempt: Callable[[Activity], Awaitable[T]],
        shortcut: Callable[[Direct], T | None] | None = None,
    ) -> T:
        """The `shortcut` is tried once first, and gives something false unless it simply succeeds."""
        failed_at, pause_s = None, 0.05
        if self._lacks_credentials:
            self._reconnect(0)
        if shortcut and self._has_served and (quick := shortcut(self._direct)):
            return quick
        while True:
            is_there = self._has_answered or self.is_known
            patience_s = self._patience_s if is_there else min(self._patience_s, _FIRST_CONTACT_S)
            try:
                watched = _watch(attempt, min(self._stall_s, patience_s))
                result = asyncio.run_coroutine_threadsafe(watched, self._fs.loop).result()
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
                failed_at = failed_at or time.monotonic()
                if time.monotonic() + pause_s - failed_at > patience_s:
                    raise StorageError(f"{failure} (tried for {time.monotonic() - failed_at:.0f} s)") from None
                time.sleep(pause_s * _jitter.uniform(0.5, 1))
                pause_s = min(2 * pause_s, 4.0, patience_s / 8)
            else:
                self._has_answered, self._has_served, self._lacks_credentials = True, True, False
                return result

    def _connect(self) -> None:
        fs = S3FileSystem(**self._options)
        client = fs.connect()
        verify = (self._options.get("client_kwargs") or {}).get("verify", fs.session.get_config_variable("ca_bundle"))
        self._extras = {**fs.s3_additional_kwargs, **fs.req_kw}
        self._fs, self._client, self._connected_at = fs, client, time.monotonic()
        self._direct = Direct(client, self._with_call, verify, self._stall_s)

    def _renew_credentials(self, error: Exception) -> bool:
        """Read the credentials again, which a client does only once. False if there can be no newer ones."""
        is_fixed = self._options.get("key") or self._options.get("anon")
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

    def _with_call(self, use: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        return asyncio.run_coroutine_threadsafe(use(self.call), self._fs.loop).result(self._stall_s)


async def _watch(attempt: Callable[[Activity], Awaitable[T]], stall_s: float) -> T:
    activity = Activity()
    task = asyncio.ensure_future(attempt(activity))
    while not task.done():
        left_s = activity.at + stall_s - time.monotonic()
        if left_s <= 0:
            # The caller reuses its buffer as soon as we return, so the attempt must be over by then.
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise TimeoutError(f"no byte moved for {stall_s:.2g} s")
        await asyncio.wait([task], timeout=left_s)
    return task.result()


def status_of(error: Exception) -> int | None:
    return error.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(error, boto.ClientError) else None


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, boto.ClientError) else ""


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
    beneath = f": {explain(cause)}" if cause is not error and isinstance(cause, OSError) else ""
    return f"{type(error).__name__}: {error}{beneath}"
