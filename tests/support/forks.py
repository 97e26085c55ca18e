"""Functions in processes of their own. They are forked from a server that has made the slow imports once."""

import atexit
import multiprocessing
import os
from multiprocessing.connection import wait

import torch

from tests.support.processes import marking

# Some imports start CUDA, which does not survive a fork.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")


def statuses_of(function, *args, envs=({},), preload=(), timeout_s=240):
    """Call `function` in one process for each of `envs`. Returns how they ended, once they have left nothing running.

    `preload` names more modules for the server, if this call is the one that starts it.
    """
    _CONTEXT.set_forkserver_preload([function.__module__, "torch._dynamo", *preload])
    with marking() as (marked, _):
        processes = [_CONTEXT.Process(target=_as_a_script, args=(marked | env, function, args)) for env in envs]
        for process in processes:
            process.start()
        try:
            while running := [process.sentinel for process in processes if process.is_alive()]:
                assert wait(running, timeout_s), f"after {timeout_s} s: {processes}"
        finally:
            for process in processes:
                process.kill()
    return [process.exitcode for process in processes]


def _as_a_script(env, function, args):
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    try:
        function(*args)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
