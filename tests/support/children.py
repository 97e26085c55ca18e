"""Functions for children that are not forks. They import this module anew, so it is a light one."""

import multiprocessing
import subprocess
from pathlib import Path

from ckpt_service.errors import CheckpointError
from ckpt_service.rank.exits import ExitWatch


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
