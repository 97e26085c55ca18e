"""A store on S3.

s3fs supplies the configured client, and we make the requests: its own calls copy the data, retry
without rewinding the body (which stores an empty object), and can hang for good on a stalled peer.
"""

import asyncio
import base64
import hashlib
import io
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from botocore import exceptions as boto
from s3fs import S3FileSystem
from zlib_ng import zlib_ng

from ckpt_service.errors import MissingError, StorageError
from ckpt_service.storage.s3_direct import Direct
from ckpt_service.storage.store import THREADS, Bytes, Store, in_parallel

T = TypeVar("T")

# An attempt is dropped once it has moved no byte for this long.
STALL_S = 30.0
# An endpoint that has never answered is more likely mistyped than down.
FIRST_CONTACT_S = 8.0

_SEND_BYTES = 1 << 20
_PART_BYTES = 64 << 20
_MAX_PARTS = 10_000
_PASSING_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "XAmzContentChecksumMismatch", "IncompleteBody"}
_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_LASTING = (boto.NoCredentialsError, boto.PartialCredentialsError, boto.ParamValidationError)
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist; create it, or correct the URL",
    "InvalidAccessKeyId": "the credentials were refused: the access key is unknown",
    "SignatureDoesNotMatch": "the credentials were refused: the secret key is wrong",
    "AccessDenied": "access was denied; check the credentials and their policy",
}
# Drawing from the global generator would change the training's random stream.
_jitter = random.SystemRandom()


class _Progress:
    """When an attempt last moved a byte."""

    def __init__(self) -> None:
        self.at = time.monotonic()

    def mark(self) -> None:
        self.at = time.monotonic()


class _Body(io.RawIOBase):
    """A seekable view of an upload: the client refuses a bare memoryview, and bytes would be a copy."""

    def __init__(self, data: Bytes, progress: _Progress) -> None:
        self._data = memoryview(data)
        self._progress = progress
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def read(self, size: int = -1) -> memoryview:
        # The client asks for little at a time, and goes through a thread pool for each part.
        chunk = self._data[self._at :] if size < 0 else self._data[self._at : self._at + max(size, _SEND_BYTES)]
        self._at += len(chunk)
        self._progress.mark()
        return chunk


class S3Store(Store):
    """Paths are "bucket/key". Passing faults are retried for `patience_s`."""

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
        self._fs = S3FileSystem(**{**options, "config_kwargs": config, "skip_instance_cache": True})
        self._client = self._fs.connect()
        self._extras = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}
        self._patience_s, self._redact = patience_s, redact
        self._has_answered = False
        verify = (options.get("client_kwargs") or {}).get("verify", self._fs.session.get_config_variable("ca_bundle"))
        self._direct = Direct(self._client, self._with_client, verify)
        self._stall_s = min(STALL_S, patience_s)

    def put(self, path: str, data: Bytes) -> None:
        crc = _crc(data)
        if not (self._has_answered and self._direct.put(path, data, {"x-amz-checksum-crc32": crc}, self._stall_s)):
            self._retry("write", path, self._upload(path, data, crc))

    def create(self, path: str, data: bytes) -> bool:
        upload = self._upload(path, data, _crc(data), IfNoneMatch="*")

        async def attempt(progress: _Progress) -> bool:
            try:
                await upload(progress)
            except boto.ClientError as error:
                if _status(error) != 412:
                    raise
                return False
            return True

        # If the reply to our write was lost, the retry conflicts with that write.
        return self._retry("write", path, attempt) or self.get(path) == data

    def get(self, path: str) -> bytes:
        async def attempt(progress: _Progress) -> bytes:
            chunks = []
            async with (await self._call("get_object", **_address(path)))["Body"] as body:
                while chunk := await body.read(1 << 20):
                    chunks.append(chunk)
                    progress.mark()
            return b"".join(chunks)

        return (self._has_answered and self._direct.get(path, self._stall_s)) or self._retry("read", path, attempt)

    def put_file(self, path: str, file: str) -> None:
        """In parts, since one request carries at most 5 GiB."""
        address = _address(path)
        upload = {**address, "UploadId": self._request("write", path, "create_multipart_upload", **address)["UploadId"]}
        try:
            parts: list[dict[str, Any]] = []
            with open(file, "rb") as source:
                part_bytes = max(_PART_BYTES, os.path.getsize(file) // _MAX_PARTS + 1)
                while (data := source.read(part_bytes)) or not parts:
                    digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
                    number = {"PartNumber": len(parts) + 1}
                    reply = self._request(
                        "write", path, "upload_part", Body=data, ContentMD5=digest, **upload, **number
                    )
                    parts.append({"ETag": reply["ETag"], **number})
            self._request("write", path, "complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except BaseException:
            with suppress(StorageError):
                self._request("write", path, "abort_multipart_upload", **upload)
            raise

    def size(self, path: str) -> int:
        if not _address(path)["Key"]:
            raise MissingError(f"s3://{path} is a bucket")
        return int(self._request("read", path, "head_object", **_address(path))["ContentLength"])

    def modified_at(self, path: str) -> float:
        return self._request("read", path, "head_object", **_address(path))["LastModified"].timestamp()

    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        async def attempt(progress: _Progress) -> int:
            wanted = f"bytes={offset}-{offset + len(into) - 1}"
            try:
                reply = await self._call("get_object", **_address(path), Range=wanted)
            except boto.ClientError as error:
                if _status(error) != 416:
                    raise
                return 0
            filled = 0
            async with reply["Body"] as body:
                while filled < len(into) and (count := await body.readinto(into[filled:])):
                    filled += count
                    progress.mark()
            return filled

        if self._has_answered and self._direct.read_into(path, offset, into, self._stall_s):
            return len(into)
        return self._retry("read", path, attempt)

    def names(self, path: str) -> list[str]:
        bucket, _, key = path.partition("/")
        prefix = key.rstrip("/") + "/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        found: list[str] = []
        while True:
            page = self._request("list", path, "list_objects_v2", **query)
            found += [item["Key"] for item in page.get("Contents", ())]
            found += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return list({entry.removeprefix(prefix).rstrip("/") for entry in found} - {""})
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, paths: Sequence[str]) -> None:
        def delete_one(path: str) -> None:
            self._request("delete", path, "delete_object", **_address(path))

        in_parallel(delete_one, paths)

    def _with_client(self, use: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        return asyncio.run_coroutine_threadsafe(use(self._call), self._fs.loop).result(self._stall_s)

    def _upload(self, path: str, data: Bytes, crc: str, **conditions: str) -> Callable[[_Progress], Awaitable[Any]]:
        fields = {**_address(path), "ContentLength": len(data), "ChecksumCRC32": crc, **conditions}
        return lambda progress: self._call("put_object", Body=_Body(data, progress), **fields)

    def _request(self, action: str, path: str, method: str, **fields: Any) -> Any:
        def attempt(progress: _Progress) -> Awaitable[Any]:
            body = {"Body": _Body(fields["Body"], progress)} if "Body" in fields else {}
            return self._call(method, **fields | body)

        return self._retry(action, path, attempt)

    async def _call(self, method: str, **fields: Any) -> Any:
        meta = self._client.meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        extras = {name: value for name, value in self._extras.items() if name in accepted}
        return await getattr(self._client, method)(**{**extras, **fields})

    def _retry(self, action: str, path: str, attempt: Callable[[_Progress], Awaitable[T]]) -> T:
        began, pause_s = time.monotonic(), 0.05
        while True:
            patience_s = self._patience_s if self._has_answered else min(self._patience_s, FIRST_CONTACT_S)
            watched = _watch(attempt, min(STALL_S, patience_s))
            try:
                result = asyncio.run_coroutine_threadsafe(watched, self._fs.loop).result()
            except Exception as error:  # transport errors share no base class
                self._has_answered |= isinstance(error, boto.ClientError)
                if _code(error) in ("NoSuchKey", "404"):  # the reply to a HEAD has only its status
                    raise MissingError(f"s3://{path} is missing") from None
                failure = f"cannot {action} s3://{path} at " + self._redact(
                    f"{self._client.meta.endpoint_url}: {_explain(error)}"
                )
                if not _is_passing(error):
                    raise StorageError(failure) from None
                if time.monotonic() + pause_s - began > patience_s:
                    raise StorageError(f"{failure} (tried for {time.monotonic() - began:.0f} s)") from None
                time.sleep(pause_s * _jitter.uniform(0.5, 1))
                pause_s = min(2 * pause_s, 4.0)
            else:
                self._has_answered = True
                return result


async def _watch(attempt: Callable[[_Progress], Awaitable[T]], stall_s: float) -> T:
    progress = _Progress()
    task = asyncio.ensure_future(attempt(progress))
    while not task.done():
        left_s = progress.at + stall_s - time.monotonic()
        if left_s <= 0:
            # The caller reuses its buffer as soon as we return, so the attempt must be over by then.
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise TimeoutError(f"no byte moved for {stall_s:.0f} s")
        await asyncio.wait([task], timeout=left_s)
    return task.result()


def _crc(data: Bytes) -> str:
    """With it the server rejects an upload that was damaged on the way."""
    return base64.b64encode(zlib_ng.crc32(data).to_bytes(4, "big")).decode()


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def _status(error: Exception) -> int | None:
    return error.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(error, boto.ClientError) else None


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, boto.ClientError) else ""


def _is_passing(error: Exception) -> bool:
    if isinstance(error, boto.ClientError):
        return _status(error) in _PASSING_STATUSES or _code(error) in _PASSING_CODES
    return not isinstance(error, _LASTING)


def _explain(error: Exception) -> str:
    if isinstance(error, boto.NoCredentialsError):
        return "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass storage_options"
    if _code(error) in _ADVICE:
        return f"{_ADVICE[_code(error)]} ({_code(error)})"
    return f"{type(error).__name__}: {error}"
