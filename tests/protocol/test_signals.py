"""A signal makes a last save, and then ends the process as it would have. Each scenario has a process of its own."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGTERM, SIGUSR1

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from ckpt_service import CheckpointError, list_checkpoints, load
from tests.support.children import ends_a_helper
from tests.support.counting import Counting, steps_in
from tests.support.forks import statuses_of
from tests.support.local import Checkpointer, connect
from tests.support.stores.gated import Gate
from tests.support.waiting import until


def status_of(scenario, *args):
    return statuses_of(scenario, *args, timeout_s=120)[0]


def train(ckpt, job, at_step_3, obeys=True):
    step = 0
    while not (obeys and ckpt.should_stop):
        job.step()
        time.sleep(0.01)
        if step == 3:
            at_step_3()
        step = ckpt.step(step + 1)
    return step


def signalled(folder, number, obeys=True):
    logging.getLogger("ckpt_service").addHandler(logging.FileHandler(folder / "log"))
    job = Counting()
    with Checkpointer(folder / "run", job.state, signal_timeout_s=1000) as ckpt:
        step = train(ckpt, job, lambda: os.kill(os.getpid(), number), obeys)
        os.kill(os.getpid(), number)  # a launcher and a scheduler may each send it
        (folder / "stopped").write_text(str(step))


@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1])
def test_a_signal_saves_at_a_boundary_and_is_delivered_after_the_close(tmp_path, number):
    assert status_of(signalled, tmp_path, number) == -number
    assert steps_in(load(tmp_path / "run")) == {int(step := (tmp_path / "stopped").read_text())}
    assert (tmp_path / "log").read_text().count(f"its last checkpoint is that of step {step}\n") == 1


def test_a_loop_that_ignores_should_stop_ends_at_its_next_boundary(tmp_path):
    assert status_of(signalled, tmp_path, SIGTERM, False) == -SIGTERM
    (saved,) = list_checkpoints(tmp_path / "run")
    assert steps_in(load(saved.path)) == {saved.step} and not (tmp_path / "stopped").exists()


def stuck(folder):
    with Checkpointer(folder, Counting().state, signal_timeout_s=0.5):
        threading.Timer(0.2, os.kill, [os.getpid(), SIGTERM]).start()
        store = torch.distributed.HashStore()
        store.get("nothing")  # waits in C++, as a collective does, where Python runs no handler


def test_a_loop_that_reaches_no_boundary_still_ends(tmp_path):
    assert status_of(stuck, tmp_path) == -SIGTERM


def with_slow_storage(gate):
    def open_late():
        time.sleep(3)
        gate.open()

    def signal_during_an_upload():
        gate.hold()
        ckpt.save(3)
        until(gate.is_holding)
        threading.Thread(target=open_late).start()
        os.kill(os.getpid(), SIGTERM)

    job = Counting()
    with Checkpointer(gate.url, job.state, storage_options=gate.options, signal_timeout_s=2) as ckpt:
        train(ckpt, job, signal_during_an_upload)


def test_the_time_of_uploads_does_not_count_against_the_signal(tmp_path):
    assert status_of(with_slow_storage, Gate(tmp_path)) == -SIGTERM
    assert len(list_checkpoints(tmp_path / "run")) == 2


def with_a_loader(folder, has_handler):
    def signal_everyone():
        for process in (*psutil.Process().children(), psutil.Process()):
            process.terminate()
        time.sleep(0.2)

    job = Counting()
    if has_handler:
        signal.signal(SIGTERM, lambda *_: ckpt.request_stop())
    with Checkpointer(folder, job.state) as ckpt:
        loader = DataLoader(range(10**6), num_workers=2, collate_fn=ends_a_helper, multiprocessing_context="fork")
        batches, step = iter(loader), job.step
        assert next(batches) == -SIGTERM
        job.step = lambda: (next(batches), step())
        train(ckpt, job, signal_everyone)


@pytest.mark.parametrize(("has_handler", "status"), [(False, -SIGTERM), (True, 0)])
def test_loader_workers_outlast_a_signal_to_every_process_and_a_programs_handler_stays(tmp_path, has_handler, status):
    assert status_of(with_a_loader, tmp_path, has_handler) == status
    assert steps_in(load(tmp_path)) == {list_checkpoints(tmp_path)[0].step}


def forks(folder):
    def arenas():
        links = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
        return sum("memfd:ckpt-service" in link for link in links)

    def child():
        assert arenas() == 0
        signal.raise_signal(SIGTERM)

    with Checkpointer(folder, Counting().state) as ckpt:
        ckpt.save(0).wait()
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        assert arenas() > 0 and process.exitcode == -SIGTERM


def test_a_fork_has_neither_our_handlers_nor_our_buffers(tmp_path):
    assert status_of(forks, tmp_path) == 0


def handlers_come_and_go(folder):
    def handlers():
        return signal.getsignal(SIGTERM), signal.getsignal(SIGUSR1)

    signal.signal(SIGUSR1, signal.SIG_IGN)
    before = handlers()
    for options in ({"signals": ()}, {"read_only": True}):
        with Checkpointer(folder, {"a": 1}, **options):
            assert handlers() == before
    first, second = Checkpointer(folder / "a", {"a": 1}), Checkpointer(folder / "b", {"a": 1})
    first.close()
    assert callable(handlers()[0]) and handlers()[1] is signal.SIG_IGN
    second.close()
    assert handlers() == before and signal.set_wakeup_fd(-1) == -1


def test_handlers_are_installed_only_where_and_while_they_are_wanted(tmp_path):
    assert status_of(handlers_come_and_go, tmp_path) == 0
    for bad in (SIGTERM, ["SIGTERM"], [signal.SIGKILL]):
        with pytest.raises(CheckpointError, match="signals must list"):
            Checkpointer(tmp_path, {"a": 1}, signals=bad)


def test_a_stop_holds_even_if_its_save_fails_and_closing_says_so(tmp_path):
    gate, job = Gate(tmp_path), Counting()
    ckpt = Checkpointer(gate.url, job.state, storage_options=gate.options)
    gate.fail()
    train(ckpt, job, ckpt.request_stop)
    with pytest.raises(CheckpointError, match="the gate is shut"):
        ckpt.close()


def test_one_ranks_request_stops_all_at_one_boundary(cpu_ranks, tmp_path):
    def scenario(rank):
        job = Counting(rank.mesh(rank.size))
        with Checkpointer(tmp_path, job.state) as ckpt:
            return train(ckpt, job, threading.Thread(target=ckpt.request_stop).start if rank.number == 1 else int)

    (step,) = set(cpu_ranks(3, scenario))
    assert steps_in(load(tmp_path)) == {step}


def test_a_request_that_has_timed_out_never_acts(tmp_path):
    job = Counting()
    with Checkpointer(tmp_path, job.state) as ckpt, ThreadPoolExecutor(1) as thread:
        ckpt.save(0).wait()
        for request in ("stop", "restore", "save"):
            with pytest.raises(
                CheckpointError, match=rf"did not get to the {request} within 0\.2 s, so it was withdrawn"
            ):
                getattr(connect(tmp_path, timeout_s=0.2), request)()
        saving, step = thread.submit(connect(tmp_path).save), 0
        while not saving.done():
            job.step()
            assert ckpt.step(step := step + 1) == step and not ckpt.should_stop
    assert [info.step for info in list_checkpoints(tmp_path)] == [0, saving.result().step]
