"""The checksum with which an S3 server rejects an upload that was damaged on the way.

No kind suits all servers. Directory buckets refuse MD5, and several other stores refuse CRC32, which is the quicker.
"""

import base64
import hashlib
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

from botocore.exceptions import ClientError
from zlib_ng import zlib_ng

from ckpt_service.storage.stores.s3_client import is_refusal_of_form
from ckpt_service.storage.stores.store import Bytes

T = TypeVar("T")


class Checksum(Enum):
    CRC32 = auto()
    MD5 = auto()
    NONE = auto()

    def of(self, data: Bytes) -> dict[str, str]:
        """Give the fields for a request that carries `data`."""
        if self is Checksum.CRC32:
            return {"ChecksumCRC32": _encoded(zlib_ng.crc32(data).to_bytes(4, "big"))}
        if self is Checksum.MD5:
            return {"ContentMD5": _encoded(hashlib.md5(data, usedforsecurity=False).digest())}
        return {}

    def announcement(self) -> dict[str, str]:
        """Give the fields for the request that begins a multipart upload."""
        if self is Checksum.CRC32:
            return {"ChecksumAlgorithm": "CRC32"}
        return {}


class Negotiation:
    """Finds the best checksum that a server takes for one kind of upload, and then keeps to it."""

    def __init__(self) -> None:
        self._taken: Checksum | None = None

    def send(self, upload: Callable[[Checksum], T]) -> T:
        if self._taken:
            return upload(self._taken)
        for checksum in (Checksum.CRC32, Checksum.MD5):
            try:
                return self._offer(checksum, upload)
            except ClientError as error:
                # Servers word the refusal in many ways. If it has another cause, the last try reports that.
                if not is_refusal_of_form(error):
                    raise
        return self._offer(Checksum.NONE, upload)

    def _offer(self, checksum: Checksum, upload: Callable[[Checksum], T]) -> T:
        reply = upload(checksum)
        self._taken = checksum
        return reply


def _encoded(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
