"""Functions for children that are not forks. They import this module anew, so it is a light one."""

import multiprocessing
import subprocess
from pathlib import Path

import psutil

from ckpt_service.errors import CheckpointError
from ckpt_service.rank.control import loader_workers
from ckpt_service.rank.control.exits import ExitWatch


def status_of(function, *args):
    process = multiprocessing.Process(target=function, args=args)
    process.start()
    process.join()
    return process.exitcode


def ends_a_helper(_):
    (helper := subprocess.Popen(["sleep", "100"])).terminate()
    return helper.wait(30)


def ends_a_helper_at_10(index):
    return ends_a_helper(index) if index == 10 else index


def report_exit(method, stage, folder):
    multiprocessing.set_start_method(method)
    print(status_of(_fail_at_exit, stage, folder))


def _fail_at_exit(stage, folder):
    def fail():
        Path(folder, "failed").touch()
        raise CheckpointError("the save has failed")

    ExitWatch(**{"close": lambda: None, stage: fail})


def signal_the_tracker(number):
    """Multiprocessing starts a process that unlinks the semaphores of a loader's queues."""
    loader_workers.cover([number])
    lock = multiprocessing.get_context("spawn").Lock()
    (tracker,) = psutil.Process().children()
    tracker.send_signal(number)
    status = Path(f"/proc/{tracker.pid}/status").read_text()
    blocked = next(line.split()[1] for line in status.splitlines() if line.startswith("SigBlk"))
    assert int(blocked, 16) >> (number - 1) & 1
    del lock
