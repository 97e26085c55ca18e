"""The temporary folders of private nodes. One that a killed job has left is removed by the next job on its host."""

import fcntl
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

# A socket's path has at most 107 bytes, and Ray adds some 70 to its folder's.
_MAX_PARENT_BYTES = 24
_PREFIX = "ray-"


class NodeFolder:
    """A new folder. It is in use for as long as any process has `descriptor` open, which holds a lock on it."""

    def __init__(self) -> None:
        parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        if len(os.fsencode(parent)) > _MAX_PARENT_BYTES:
            parent = "/tmp"
        # Another host may share the parent, and its locks may not show here.
        mark = f"ckpt-service@{socket.gethostname()}"
        for marked in Path(parent).glob(f"{_PREFIX}*/{mark}"):
            _remove_if_abandoned(marked)
        self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        self.descriptor = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):  # where there are no locks, nobody else may remove it
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            Path(self.path, mark).touch()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.descriptor)


def _remove_if_abandoned(mark: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(mark.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(mark.parent)
        finally:
            os.close(descriptor)
