"""A keeper finds out where a real process is, and how it has died, and does it no harm."""

import asyncio
import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager

import psutil
import pytest
import torch

from ckpt_service.protocol.keeper import observer, stacks
from ckpt_service.protocol.keeper.death import DeathWatch
from ckpt_service.protocol.keeper.observer import Observer
from ckpt_service.protocol.messages.hangs import DUMP_SIGNAL, Condition, Look, Place
from ckpt_service.protocol.processes import Process
from ckpt_service.rank.connections import witness
from tests.support.waiting import until


@contextmanager
def trainer(work, before=lambda: None):
    """Give a fork that does `work`, its observer, and a function that looks at it."""

    def main():
        before()
        theirs.send((witness.witness(), threading.get_ident()))
        work()
        os._exit(0)

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.Process(target=main)).start()
    try:
        handle, thread = ours.recv()
        watcher = Observer(process.pid, handle)
        yield process, watcher, lambda: watcher.look(thread)
    finally:
        process.kill()
        process.join()


def found_in(look, function, condition=Condition.ANSWERS):
    def is_there():
        return (one := look()).own_frame.endswith(f" in {function}") and one.condition is condition and one

    return until(is_there)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(observer, "ANSWER_S", 0.5)


def sleeps():
    time.sleep(1000)


def sleeps_with_the_gil():
    ctypes.PyDLL(None).sleep(1000)  # any signal to this thread would end it


def spins_with_the_gil():
    re.match("(a+)+$", "a" * 100 + "b")


@pytest.mark.parametrize("work", [sleeps_with_the_gil, spins_with_the_gil])
def test_a_process_that_holds_the_gil_shows_its_stack_and_is_not_woken(impatient, work):
    with trainer(work, lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})) as (process, _, look):
        first, second = (found_in(look, work.__name__, Condition.HOLDS_GIL) for _ in range(2))
        assert first.digest == second.digest and first.place is Place.PROGRAM and process.is_alive()
        assert (second.usage.cpu_s - first.usage.cpu_s > 0.1) == (work is spins_with_the_gil)


def test_a_process_that_takes_the_gil_in_the_middle_of_an_answer_is_seen_to_hold_it(impatient, monkeypatch):
    def write_and_tell(self, line):
        write(self, line)
        has_answered.set()
        sum(range(100_000))  # until the training thread is next in line for the GIL

    has_answered, write = threading.Event(), witness._Witness._write
    monkeypatch.setattr(witness._Witness, "_write", write_and_tell)
    with trainer(lambda: has_answered.wait() and sleeps_with_the_gil()) as (_, _, look):
        assert look().condition is Condition.ANSWERS
        assert found_in(look, "sleeps_with_the_gil", Condition.HOLDS_GIL).place is Place.PROGRAM


def test_a_warning_goes_to_the_log_or_else_to_standard_error(impatient, tmp_path):
    def redirect():
        os.dup2(os.open(tmp_path / "stderr", os.O_WRONLY | os.O_CREAT), 2)
        witness.log.warning = lambda _, text: (tmp_path / "log").write_text(text)

    with trainer(sleeps, redirect) as (_, watcher, _):
        watcher.warn("it hangs\n  here")
        assert until(lambda: (tmp_path / "log").exists() and (tmp_path / "log").read_text()) == "it hangs\n  here"
    with trainer(sleeps_with_the_gil, redirect) as (_, watcher, look):
        found_in(look, "sleeps_with_the_gil", Condition.HOLDS_GIL)
        watcher.warn("it hangs")
        assert (tmp_path / "stderr").read_text() == "it hangs\n"


def test_a_stopped_process_is_seen_to_be_and_one_that_has_gone_is_not_judged():
    with trainer(sleeps) as (process, _, look):
        found_in(look, "sleeps")
        psutil.Process(process.pid).suspend()
        until(lambda: look().condition is Condition.STOPPED)
    assert look() == Look(Condition.UNSEEN)


def test_a_programs_own_handler_is_left_alone(impatient):
    def take_the_signal():
        witness.witness()  # of an earlier job
        signal.signal(DUMP_SIGNAL, lambda *_: os._exit(1))

    with trainer(spins_with_the_gil, take_the_signal) as (process, _, look):
        assert until(lambda: (one := look()).condition is Condition.HOLDS_GIL and one).frames == ()
        assert process.is_alive()


def test_a_job_takes_the_signal_again_after_a_framework_has_reset_it(impatient):
    def run_an_earlier_job():
        witness.witness()
        signal.signal(DUMP_SIGNAL, signal.getsignal(DUMP_SIGNAL))  # as Lightning does with all signals after `fit`

    with trainer(sleeps_with_the_gil, run_an_earlier_job) as (_, _, look):
        assert found_in(look, "sleeps_with_the_gil", Condition.HOLDS_GIL).place is Place.PROGRAM


def test_a_process_that_has_become_another_program_is_left_alone():
    with trainer(lambda: os.execvp("sleep", ["sleep", "1000"])) as (process, _, look):
        until(lambda: psutil.Process(process.pid).name() == "sleep")
        assert look().condition is Condition.UNSEEN and process.is_alive()


def test_the_work_of_a_child_counts():
    with trainer(lambda: subprocess.run(["timeout", "1", "sha1sum", "/dev/zero"]) and sleeps()) as (_, _, look):
        until(lambda: look().usage.io_bytes > 16 << 20)


def test_compiling_is_told_from_running_what_was_compiled():
    def places():
        frames = [stacks.Frame(one.filename, "1", one.name) for one in reversed(traceback.extract_stack())]
        found.append(stacks.with_stack(Look(Condition.ANSWERS), {1: frames}, 1).place)

    def backend(graph, _):
        places()
        return lambda *inputs: (places(), graph(*inputs))[1]

    found = []
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert found == [Place.COMPILER, Place.PROGRAM]


@pytest.mark.parametrize(("ending", "exit_code"), [("kill -KILL $$", -9), ("kill -TERM $$", -15), ("exit 3", 3)])
def test_a_death_is_noticed_with_its_signal_or_status(ending, exit_code):
    async def watch(process):
        death = DeathWatch(Process(process.pid))
        process.stdin.close()
        return await death.wait(), death.exit_code

    with subprocess.Popen(["sh", "-c", f"read line; {ending}"], stdin=subprocess.PIPE) as process:
        assert asyncio.run(watch(process)) == (True, exit_code)
