"""How `connect` finds the Ray cluster of a job on this host: a file that only its user can read or write."""

import json
import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from ckpt_service.protocol import names


def _folder() -> Path:
    # Not the temporary folder of the environment, which another terminal may not share.
    folder = Path(f"/tmp/ckpt-service-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    return folder


class JobFile:
    """Says that this process has a job on the run at `url`. Without one, RAY_ADDRESS still finds the job."""

    def __init__(self, url: str, address: str) -> None:
        self._file: Path | None = None
        with suppress(OSError):
            _live("")
            self._file = _folder() / f"{names.run_key(url)}-{uuid.uuid4().hex}"
            # A job of the first release passes over a file of four fields. One of three it would delete as stale.
            self._file.write_text(json.dumps([address, os.getpid(), psutil.Process().create_time(), None]))

    def remove(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


def addresses(url: str) -> list[str]:
    """List the clusters of this host's jobs on the run, newest first."""
    with suppress(OSError):
        return _live(names.run_key(url))
    return []


def _live(key: str) -> list[str]:
    """Read the files whose names start with `key`, and clear those of processes that have died."""
    found = []
    for file in _folder().glob(f"{key}*"):
        with suppress(OSError, ValueError):
            address, pid, started, *_ = json.loads(file.read_text())
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                # The first release wrote its start as text. Setting the clock moves it.
                is_same = isinstance(started, str) or abs(process.create_time() - started) < 60
                if is_same and process.status() != psutil.STATUS_ZOMBIE:
                    found.append((file.stat().st_mtime, address))
                    continue
            file.unlink()
    return [address for _, address in sorted(found, reverse=True)]
