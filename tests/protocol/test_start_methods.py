"""Processes that are not plain forks, as a loader's workers are not by default from Python 3.14 on."""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from itertools import islice
from signal import SIGTERM, SIGUSR1

import psutil
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ckpt_service import list_checkpoints, load
from tests.support import children
from tests.support.counting import Counting, steps_in
from tests.support.forks import statuses_of
from tests.support.local import Checkpointer
from tests.support.processes import run


def signal_descendants(number):
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def with_a_loader(folder, kind, method, number):
    multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_forkserver_preload([])
    assert children.status_of(os.getpid) == 0  # so a fork server is running before the job opens
    job = Counting()
    with Checkpointer(folder, job.state, signal_timeout_s=1000) as ckpt:
        assert children.status_of(signal.raise_signal, number) == -number, "other processes are as they were"
        batches = iter(kind(range(10**6), batch_size=None, num_workers=1, collate_fn=children.ends_a_helper_at_10))
        signal_descendants(number)  # while the worker starts
        assert next(batches) == 0
        signal_descendants(number)
        assert list(islice(batches, 10)) == [*range(1, 10), -SIGTERM]  # more than were fetched ahead
        os.kill(os.getpid(), number)
        step = 0
        while not ckpt.should_stop:
            next(batches)
            job.step()
            step = ckpt.step(step + 1)


@pytest.mark.sweep("StatefulDataLoader-forkserver-10")
@pytest.mark.parametrize(
    ("kind", "method", "number"),
    [(DataLoader, "spawn", SIGTERM), (DataLoader, "forkserver", SIGTERM), (StatefulDataLoader, "forkserver", SIGUSR1)],
)
def test_loader_workers_outlast_a_signal_to_every_process_and_end_with_the_job(tmp_path, kind, method, number):
    assert statuses_of(with_a_loader, tmp_path, kind, method, number) == [-number]
    assert steps_in(load(tmp_path)) == {list_checkpoints(tmp_path)[0].step}


def test_the_tracker_of_semaphores_outlasts_the_signal_too():
    code = f"from tests.support import children; children.signal_the_tracker({SIGUSR1:d})"
    assert run(sys.executable, "-c", code).stderr == ""


def after_the_close(folder):
    multiprocessing.set_forkserver_preload([])
    with Checkpointer(folder, {"a": 1}):
        batches = iter(DataLoader(range(10**6), num_workers=1, multiprocessing_context="forkserver"))
        next(batches)
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join()


def test_a_loaders_worker_heeds_signals_again_once_the_job_has_closed(tmp_path):
    assert statuses_of(after_the_close, tmp_path, timeout_s=120) == [0]


LEFT_OPEN = []


def leaves_all_open(folder, method):
    multiprocessing.set_forkserver_preload([])
    LEFT_OPEN.append(Checkpointer(folder, {"a": 1}))
    LEFT_OPEN.append(iter(DataLoader(range(10**6), num_workers=1, multiprocessing_context=method)))
    next(LEFT_OPEN[-1])


def in_a_child(*args):
    assert children.status_of(leaves_all_open, *args) == 0


@pytest.mark.sweep("fork")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_child_that_leaves_its_job_and_its_loader_open_ends(tmp_path, method):
    """So does a rank of `torch.multiprocessing.spawn` that fails. It sends its workers SIGTERM, and waits for them."""
    assert statuses_of(in_a_child, tmp_path, method, timeout_s=60) == [0]


@pytest.mark.sweep("finish-fork", "close-spawn")
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("stage", ["finish", "close"])
def test_a_child_whose_last_save_fails_at_its_exit_does_not_end_well(tmp_path, method, stage):
    code = f"from tests.support import children; children.report_exit({method!r}, {stage!r}, {str(tmp_path)!r})"
    has_failed = run(sys.executable, "-c", code).stdout.strip() == "1"
    # Before Python 3.13 a fork runs no `atexit` function, and so does not get as far as closing.
    is_reached = stage == "finish" or method == "spawn" or sys.version_info >= (3, 13)
    assert (tmp_path / "failed").exists() or not is_reached
    assert has_failed == (tmp_path / "failed").exists()
