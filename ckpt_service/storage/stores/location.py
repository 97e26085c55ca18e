"""A URL as the user gave it, settled so that it means the same in every process."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import fsspec

from ckpt_service.arrow_paths import ARROW_OPTION, arrow_path
from ckpt_service.errors import CheckpointError, StorageError
from ckpt_service.storage.stores import environment
from ckpt_service.storage.stores.generic import GenericStore
from ckpt_service.storage.stores.local import LocalStore
from ckpt_service.storage.stores.store import Folder, Store
from ckpt_service.url_secrets import HIDDEN, SECRET_NAME, secrets_in, without_secrets

if TYPE_CHECKING:
    from ckpt_service.storage.stores.s3 import S3Store

# How long passing storage faults are retried.
PATIENCE_S = 120.0

_URL = re.compile(r"([a-zA-Z][\w+.:-]*)://(.*)", re.DOTALL)

_last_s3: "tuple[object, S3Store] | None" = None


@dataclass(frozen=True)
class Location:
    """Can be sent to actors. `url` is safe to show; the other fields may hold credentials."""

    url: str
    protocol: str
    target: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)

    @classmethod
    def of(cls, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Self:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url) or "\0" in os.fspath(url):
            raise CheckpointError(f"a URL or a path is needed, not {without_secrets(repr(url))}")
        text = os.fspath(url)
        options = dict(storage_options or {})
        if text.startswith(("s3:/", "gs:/", "http:/", "https:/")) and not _URL.fullmatch(text):
            shown = without_secrets(text.replace(":/", "://", 1)).replace("://", ":/", 1)
            raise CheckpointError(f"{shown} has lost a slash. Write two, in a string and not in a pathlib.Path")
        match = _URL.fullmatch(text)
        if match:
            protocol = match[1].lower()
            path = match[2]
        else:
            protocol = "file"
            path = text
        if protocol in ("file", "local"):
            if match and path.startswith("localhost/"):
                path = path.removeprefix("localhost")
            path = os.path.realpath(os.path.expanduser(path))
            return cls(path, "file", path, {})
        if protocol in ("s3", "s3a"):
            path = "/".join(part for part in path.split("/") if part)
            if not re.fullmatch(r"[\w.-]+", path.partition("/")[0]) or without_secrets(text) != text:
                raise CheckpointError("an S3 URL is s3://BUCKET/PATH; credentials go in storage_options")
            return cls(f"s3://{path}", "s3", path, environment.s3_options(options))
        if protocol in ("az", "abfs", "abfss") and re.search("[?#]", path):
            raise CheckpointError("a path on Azure cannot have ? or #, at which adlfs would cut it short")
        target = f"{protocol}://{path.rstrip('/')}"
        return cls(without_secrets(target), protocol, target, options)

    @property
    def target_url(self) -> str:
        """What gives this location again, in any process. It may hold secrets."""
        if self.protocol in ("file", "s3"):
            return self.url
        return self.target

    def beside(self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> "Location":
        """Another location, which has our options if it has our protocol and none of its own."""
        other = Location.of(url, storage_options)
        if storage_options is not None or other.protocol != self.protocol:
            return other
        is_inside = f"{other.url}/".startswith(f"{self.url}/")
        if is_inside and self.protocol not in ("file", "s3"):
            url = self.target + other.url.removeprefix(self.url)
        return Location.of(url, self.options)

    def sibling(self, name: str) -> "Location":
        """Another in the same folder, which has any secrets of this one's URL."""
        return Location.of(f"{self.target_url.rpartition('/')[0]}/{name}", self.options)

    def open(self, patience_s: float = PATIENCE_S, *, is_known: bool = False) -> Folder:
        """Open it with a client for this process. If it `is_known` to work, silence is an outage and no typo."""
        if self.protocol == "file":
            return Folder(LocalStore(), self.target, self.url)
        if HIDDEN in self.target.partition("?")[2]:
            raise CheckpointError(
                f"{self.url} was recorded without its secrets, and cannot be opened. Restore from the whole URL again"
            )
        try:
            if ARROW_OPTION in self.options:
                from fsspec.implementations.arrow import ArrowFSWrapper

                fs = ArrowFSWrapper(self.options[ARROW_OPTION], skip_instance_cache=True)
                # Some releases of the wrapper ignore the range that they are given.
                fs.cat_file = functools.partial(fsspec.AbstractFileSystem.cat_file, fs, seekable=True)
                path = arrow_path(self.target_url)
            elif self.protocol == "s3":
                return Folder(self._s3_store(min(patience_s, PATIENCE_S), is_known), self.target, self.url)
            else:
                fs, path = fsspec.url_to_fs(self.target, **{**self.options, "skip_instance_cache": True})
            return Folder(GenericStore(fs, self.redact), path, self.url)
        except Exception as error:  # back ends raise their client library's errors
            raise StorageError(self.redact(f"cannot open {self.url}: {type(error).__name__}: {error}")) from None

    def _s3_store(self, patience_s: float, is_known: bool) -> Store:
        """The last one is used again, since a client takes a tenth of a second to make. None survives a fork."""
        from ckpt_service.storage.stores.s3 import S3Store  # slow to import

        global _last_s3
        last = _last_s3
        wanted = (os.getpid(), self.options, patience_s)
        if last is None or last[0] != wanted:
            last = wanted, S3Store(self.options, patience_s, self.redact)
            _last_s3 = last
        last[1].client.is_known |= is_known
        return last[1]

    def redact(self, text: str) -> str:
        """Take the credentials out of a back end's own words."""
        text = without_secrets(text)
        for secret in sorted(_secrets({"": self.target, **self.options}), key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str):
            found = list(secrets_in(value))
            if SECRET_NAME.search(str(name)):
                found.append(value)
            # A very short one would garble the message, and protects nothing.
            yield from (secret for secret in found if len(secret) >= 4)
