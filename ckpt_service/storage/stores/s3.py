"""A store on S3."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from botocore.exceptions import ClientError

from ckpt_service.errors import MissingError, StorageError
from ckpt_service.storage.stores.s3_checksums import Checksum, Negotiation
from ckpt_service.storage.stores.s3_client import Client, status_of
from ckpt_service.storage.stores.s3_replies import ReplyBody
from ckpt_service.storage.stores.store import Bytes, Store, in_parallel, no_conditional_write, too_large

_PART_BYTES = 64 << 20
_MAX_PARTS = 10_000
_BATCH_KEYS = 1000
# The size of an object, in the range of a reply that does not give it.
_UNKNOWN = "*"
# S3 may take minutes to join the parts of a large object.
_COMPLETING_S = 900


class _Upload(NamedTuple):
    """A multipart upload that has begun."""

    address: dict[str, str]  # with its id
    checksum: Checksum
    parts: list[dict[str, Any]]


class S3Store(Store):
    """Paths are "bucket/key". The options are those of s3fs, and `conditional_put`."""

    def __init__(self, options: Mapping[str, Any], patience_s: float, redact: Callable[[str], str]) -> None:
        options = dict(options)
        self.has_atomic_create = options.pop("conditional_put", True)
        self.client = Client(options, patience_s, redact)
        self._puts = Negotiation()
        self._multiparts = Negotiation()

    def put(self, path: str, data: Bytes) -> None:
        self.client.retry("write", path, lambda: self._put(path, data))

    def create(self, path: str, data: bytes) -> bool:
        if not self.has_atomic_create:
            try:
                self.size(path)
            except MissingError:
                self.put(path, data)
            return self.holds(path, data)

        def attempt() -> bool:
            try:
                self._put(path, data, IfNoneMatch="*")
            except ClientError as error:
                if status_of(error) == 501:
                    raise no_conditional_write(f"s3://{path}") from None
                if status_of(error) != 412:
                    raise
                return False
            return True

        # If the reply to our write was lost, the retry conflicts with that write.
        return self.client.retry("write", path, attempt) or self.holds(path, data)

    def get(self, path: str, max_bytes: int) -> bytes:
        def attempt() -> bytes:
            with ReplyBody(self.client.call("get_object", **_address(path))) as body:
                data = body.read_all(max_bytes)
            if data is None:
                raise too_large(f"s3://{path}", max_bytes)
            return data

        return self.client.retry("read", path, attempt)

    def put_file(self, path: str, file: str) -> None:
        """Upload a file in parts, since one request carries at most 5 GiB."""
        with open(file, "rb") as source:
            nbytes = os.path.getsize(file)
            part_bytes = max(_PART_BYTES, nbytes // _MAX_PARTS + 1)
            upload = self._begin(path, source.read(part_bytes))
            try:
                while data := source.read(part_bytes):
                    self.client.retry("write", path, functools.partial(self._add_part, upload, data))
                self._complete(path, upload, nbytes)
            except BaseException:
                with suppress(StorageError):
                    self.client.request("write", path, "abort_multipart_upload", **upload.address)
                raise

    def size(self, path: str) -> int:
        if not _address(path)["Key"]:
            raise MissingError(f"s3://{path} is a bucket")
        return int(self._head(path, "ContentLength"))

    def modified_at(self, path: str) -> float:
        return self._head(path, "LastModified").timestamp()

    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        return self._read(path, range(offset, offset + len(into)), into, lambda *_: None)

    def read_through(self, path: str, span: range, buffer: memoryview, take: Callable[[int, int], None]) -> bool:
        return self._read(path, span, buffer, take) == len(span)

    def names(self, path: str) -> list[str]:
        bucket, _, key = path.partition("/")
        prefix = ""
        if key:
            prefix = key.rstrip("/") + "/"
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}

        def attempt() -> Any:
            page = self.client.call("list_objects_v2", **query)
            # The client takes an empty or foreign reply for an empty listing.
            if "IsTruncated" not in page or (page["IsTruncated"] and "NextContinuationToken" not in page):
                raise OSError("the reply is not a listing")
            return page

        found: list[str] = []
        while True:
            page = self.client.retry("list", path, attempt)
            found += [item["Key"] for item in page.get("Contents", ())]
            found += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
            if not page["IsTruncated"]:
                return list({entry.removeprefix(prefix).rstrip("/") for entry in found} - {""})
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, paths: Sequence[str]) -> None:
        def delete_one(path: str) -> None:
            with suppress(MissingError):
                self.client.request("delete", path, "delete_object", **_address(path))

        batches = [paths[first : first + _BATCH_KEYS] for first in range(0, len(paths), _BATCH_KEYS)]
        in_parallel(delete_one, [path for left in in_parallel(self._delete_batch, batches) for path in left])

    def _head(self, path: str, field: str) -> Any:
        reply = self.client.request("read", path, "head_object", **_address(path))
        if field not in reply:
            raise StorageError(f"cannot read s3://{path}: the reply has no {field}. A proxy may have taken it out")
        return reply[field]

    def _delete_batch(self, paths: Sequence[str]) -> Sequence[str]:
        """Returns those that are not known to be gone. Each gets a request of its own, which explains any failure."""
        bucket = _address(paths[0])["Bucket"]
        keys = [{"Key": _address(path)["Key"]} for path in paths]

        def attempt() -> set[str]:
            try:
                reply = self.client.call("delete_objects", Bucket=bucket, Delete={"Objects": keys})
            except ClientError as error:
                if status_of(error) not in (400, 403, 405, 501):
                    raise
                return set()  # not every store has this request, or takes its checksum
            return {f"{bucket}/{item['Key']}" for item in reply.get("Deleted", ())}

        is_batch = len(paths) > 1 and all(path.startswith(f"{bucket}/") and path.isprintable() for path in paths)
        if not is_batch:
            return paths
        gone = self.client.retry("delete", paths[0], attempt)
        return [path for path in paths if path not in gone]

    def _read(self, path: str, span: range, buffer: memoryview, take: Callable[[int, int], None]) -> int:
        def attempt() -> int:
            try:
                reply = self.client.call("get_object", **_address(path), Range=f"bytes={span.start}-{span.stop - 1}")
            except ClientError as error:
                if status_of(error) != 416:
                    raise
                return 0
            with ReplyBody(reply) as body:
                # A server that has ignored the range says nothing of it.
                whole = f"bytes 0-/{reply.get('ContentLength', _UNKNOWN)}"
                served, _, size = reply.get("ContentRange", whole).partition("/")
                if not served.startswith(f"bytes {span.start}-"):
                    raise OSError("the reply is not of the range that was asked for")
                at = span.start
                while at < span.stop and (count := body.read_into(buffer[: span.stop - at])):
                    take(at, count)
                    at += count
                    if count < len(buffer):
                        break
                body.finish()
            if at < span.stop and size == _UNKNOWN:
                size = str(self.size(path))
            if at < span.stop and size != str(at):
                raise OSError("the reply ended early")
            return at - span.start

        return self.client.retry("read", path, attempt)

    def _put(self, path: str, data: Bytes, **condition: str) -> None:
        fields = {**_address(path), "Body": data, "ContentLength": len(data), **condition}
        self._puts.send(lambda checksum: self.client.call("put_object", **fields, **checksum.of(data)))

    def _begin(self, path: str, first_part: bytes) -> _Upload:
        """Begin a multipart upload. A server may refuse its checksum only once a part comes with it."""

        def attempt(checksum: Checksum) -> _Upload:
            begun = self.client.call("create_multipart_upload", **_address(path), **checksum.announcement())
            upload = _Upload({**_address(path), "UploadId": begun["UploadId"]}, checksum, [])
            try:
                self._add_part(upload, first_part)
            except BaseException:
                with suppress(Exception):
                    self.client.call("abort_multipart_upload", **upload.address)
                raise
            return upload

        return self.client.retry("write", path, lambda: self._multiparts.send(attempt))

    def _add_part(self, upload: _Upload, data: bytes) -> None:
        number = len(upload.parts) + 1
        checksum = upload.checksum.of(data)
        reply = self.client.call("upload_part", Body=data, PartNumber=number, **upload.address, **checksum)
        # A server that has ignored the checksum does not repeat it, and may refuse it in the list of parts.
        taken = {name: value for name, value in checksum.items() if name in reply}
        upload.parts.append({"PartNumber": number, "ETag": reply["ETag"], **taken})

    def _complete(self, path: str, upload: _Upload, nbytes: int) -> None:
        fields = {**upload.address, "MultipartUpload": {"Parts": upload.parts}}

        def attempt() -> bool:
            try:
                self.client.call("complete_multipart_upload", _COMPLETING_S, **fields)
            except ClientError as error:
                if error.response["Error"]["Code"] != "NoSuchUpload":
                    raise
                return False
            return True

        # If the reply was lost, the retry finds no such upload.
        if not self.client.retry("write", path, attempt) and self.size(path) != nbytes:
            raise StorageError(f"cannot write s3://{path}: its upload was aborted")


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}
