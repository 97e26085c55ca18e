"""A store on S3."""

import base64
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from botocore.exceptions import ClientError
from zlib_ng import zlib_ng

from ckpt_service.errors import MissingError, StorageError
from ckpt_service.storage.stores.s3_client import Activity, Body, Client, status_of
from ckpt_service.storage.stores.store import Bytes, Store, in_parallel, no_conditional_write, too_large

_PART_BYTES = 64 << 20
_MAX_PARTS = 10_000
# S3 may take minutes to join the parts of a large object.
_COMPLETING_S = 900


class S3Store(Store):
    """Paths are "bucket/key". The options are those of s3fs, and `conditional_put`."""

    def __init__(self, options: Mapping[str, Any], patience_s: float, redact: Callable[[str], str]) -> None:
        options = dict(options)
        self._is_conditional = options.pop("conditional_put", True)
        self.client = Client(options, patience_s, redact)

    def put(self, path: str, data: Bytes) -> None:
        crc = _crc(data)
        upload, headers = self._upload(path, data, crc), {"x-amz-checksum-crc32": crc}
        self.client.retry("write", path, upload, lambda direct: direct.put(path, data, headers))

    def create(self, path: str, data: bytes) -> bool:
        if not self._is_conditional:
            try:
                self.size(path)
            except MissingError:
                self.put(path, data)
            return self.holds(path, data)
        upload = self._upload(path, data, _crc(data), IfNoneMatch="*")

        async def attempt(activity: Activity) -> bool:
            try:
                await upload(activity)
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
        async def attempt(activity: Activity) -> bytes:
            chunks: list[bytes] = []
            left = max_bytes
            reply = await self.client.call("get_object", **_address(path))
            async with reply["Body"] as body:
                while reply.get("ContentLength", 0) <= max_bytes and left >= 0:
                    if not (chunk := await body.read(1 << 20)):
                        return b"".join(chunks)
                    chunks.append(chunk)
                    left -= len(chunk)
                    activity.mark()
            raise too_large(f"s3://{path}", max_bytes)

        return self.client.retry("read", path, attempt, lambda direct: direct.get(path, max_bytes))

    def put_file(self, path: str, file: str) -> None:
        """Upload a file in parts, since one request carries at most 5 GiB."""
        address = _address(path)
        # CRC32, since directory buckets refuse MD5.
        begun = self.client.request("write", path, "create_multipart_upload", ChecksumAlgorithm="CRC32", **address)
        upload = {**address, "UploadId": begun["UploadId"]}
        try:
            parts: list[dict[str, Any]] = []
            with open(file, "rb") as source:
                part_bytes = max(_PART_BYTES, os.path.getsize(file) // _MAX_PARTS + 1)
                while (data := source.read(part_bytes)) or not parts:
                    part = {"PartNumber": len(parts) + 1, "ChecksumCRC32": _crc(data)}
                    reply = self.client.request("write", path, "upload_part", Body=data, **upload, **part)
                    parts.append({"ETag": reply["ETag"], **part})
            self._complete(path, upload, parts, os.path.getsize(file))
        except BaseException:
            with suppress(StorageError):
                self.client.request("write", path, "abort_multipart_upload", **upload)
            raise

    def size(self, path: str) -> int:
        if not _address(path)["Key"]:
            raise MissingError(f"s3://{path} is a bucket")
        return int(self.client.request("read", path, "head_object", **_address(path))["ContentLength"])

    def modified_at(self, path: str) -> float:
        return self.client.request("read", path, "head_object", **_address(path))["LastModified"].timestamp()

    def read_into(self, path: str, offset: int, into: memoryview) -> int:
        async def attempt(activity: Activity) -> int:
            try:
                wanted = f"bytes={offset}-{offset + len(into) - 1}"
                reply = await self.client.call("get_object", **_address(path), Range=wanted)
            except ClientError as error:
                if status_of(error) != 416:
                    raise
                return 0
            filled = 0
            async with reply["Body"] as body:
                # A server that has ignored the range says nothing of it.
                served, _, size = reply.get("ContentRange", f"bytes 0-/{reply['ContentLength']}").partition("/")
                if not served.startswith(f"bytes {offset}-"):
                    raise OSError("the reply is not of the range that was asked for")
                while filled < len(into) and (count := await body.readinto(into[filled:])):
                    filled += count
                    activity.mark()
            if filled < len(into) and size != str(offset + filled):
                raise OSError("the reply ended early")
            return filled

        return self.client.retry("read", path, attempt, lambda direct: direct.read_into(path, offset, into))

    def names(self, path: str) -> list[str]:
        bucket, _, key = path.partition("/")
        prefix = key.rstrip("/") + "/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}

        async def attempt(_: Activity) -> Any:
            page = await self.client.call("list_objects_v2", **query)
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

        in_parallel(delete_one, paths)

    def _complete(self, path: str, upload: dict[str, str], parts: list[dict[str, Any]], nbytes: int) -> None:
        async def attempt(activity: Activity) -> bool:
            activity.mark(quiet_s=_COMPLETING_S)
            try:
                await self.client.call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
            except ClientError as error:
                if error.response["Error"]["Code"] != "NoSuchUpload":
                    raise
                return False
            return True

        # If the reply was lost, the retry finds no such upload.
        if not self.client.retry("write", path, attempt) and self.size(path) != nbytes:
            raise StorageError(f"cannot write s3://{path}: its upload was aborted")

    def _upload(self, path: str, data: Bytes, crc: str, **conditions: str) -> Callable[[Activity], Awaitable[Any]]:
        fields = {**_address(path), "ContentLength": len(data), "ChecksumCRC32": crc, **conditions}
        return lambda activity: self.client.call("put_object", Body=Body(data, activity), **fields)


def _crc(data: Bytes) -> str:
    """Compute the checksum with which the server rejects an upload that was damaged on the way."""
    return base64.b64encode(zlib_ng.crc32(data).to_bytes(4, "big")).decode()


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}
