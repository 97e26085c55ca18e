"""Finding Ray clusters without importing Ray: the user's, and those of this host's jobs.

A job leaves a file on each of its hosts, which only its user can read or write.
"""

import json
import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from ckpt_service.protocol import Cluster, names
from ckpt_service.protocol.network import answers
from ckpt_service.protocol.processes import command_lines


def running_address() -> str | None:
    """Find the cluster that `ray.init()` would join: that of RAY_ADDRESS, or else of this user's `ray start`."""
    if address := os.environ.get("RAY_ADDRESS"):
        if address == "local":
            return None
        return address
    folder = os.environ.get("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp"))
    with suppress(OSError):
        address = Path(folder, "ray", "ray_current_cluster").read_text().strip()
        # Ray would wait for minutes for a cluster that died without clearing its address.
        if _has_own_node(address) and answers(address):
            return address
    return None


def _has_own_node(address: str) -> bool:
    """Whether this user runs a node of that cluster here. A job hands its cloud keys to the cluster that it joins."""
    return any(f"--gcs-address={address}" in line and line[0].endswith("/raylet") for _, line in command_lines())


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

    def __init__(self, url: str, cluster: Cluster) -> None:
        self._file: Path | None = None
        with suppress(OSError):
            _live("")
            self._file = _folder() / f"{names.run_key(url)}-{uuid.uuid4().hex}"
            self._file.write_text(json.dumps([cluster.address, os.getpid(), psutil.Process().create_time(), cluster]))

    def remove(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


def clusters(url: str) -> list[Cluster]:
    """List the clusters of this host's jobs on the run, newest first."""
    with suppress(OSError):
        return _live(names.run_key(url))
    return []


def _live(key: str) -> list[Cluster]:
    """Read the files whose names start with `key`, and clear those of processes that have died."""
    found = []
    for file in _folder().glob(f"{key}*"):
        with suppress(OSError, ValueError, TypeError):  # it is gone, half written or malformed
            _, pid, started_at, cluster = json.loads(file.read_text())
            if _is_running(pid, started_at):
                found.append((file.stat().st_mtime, Cluster(*cluster)))
            else:
                file.unlink()
    return [cluster for _, cluster in sorted(found, key=lambda item: -item[0])]


def _is_running(pid: int, started_at: float) -> bool:
    try:
        process = psutil.Process(pid)
        is_same = abs(process.create_time() - started_at) < 60  # setting the clock moves it
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
