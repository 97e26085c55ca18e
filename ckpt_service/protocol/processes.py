"""Processes on this host: starting one that outlives this one, finding them, and watching one."""

import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

# Slurm and systemd signal every process of a job. Ours must outlast the ranks, which save on a signal.
BLOCKED = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP}


def start_apart(
    arguments: Sequence[str], descriptors: Sequence[int], signals: Collection[int], env: Mapping[str, str], output: int
) -> subprocess.Popen[bytes]:
    """Run a module, which is the first of the `arguments`. It outlasts the usual signals to a job, and `signals`."""
    env = {**env, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # A mask is inherited by every descendant, whatever handlers Ray installs in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*BLOCKED, *signals})
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            pass_fds=descriptors,
            start_new_session=True,  # torchrun kills a rank's whole process group
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def command_lines() -> Iterator[tuple[int, list[str]]]:
    """Give the id and the command line of each process of this user."""
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid():
                yield pid, process.cmdline()


class Process:
    """A process, which psutil tells from a later one with the same id."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process = None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    @property
    def is_alive(self) -> bool:
        try:
            return bool(self._process and self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False
        except OSError:  # this process has no descriptor to spare
            return psutil.pid_exists(self.pid)

    @property
    def is_stopped(self) -> bool:
        with suppress(psutil.Error, OSError):
            return bool(self._process and self._process.status() == psutil.STATUS_STOPPED)
        return False

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.kill()
