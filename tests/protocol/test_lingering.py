"""Which endings leave a job's snapshots in memory, and how the next job on the host takes them from their custodians.

Each job has a process of its own, which its services end with, as they do with a private cluster.
"""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckpt_service import Schedule, Staging, list_checkpoints, load
from ckpt_service.memory import custodian
from ckpt_service.memory.arena import Arena
from ckpt_service.protocol import Cluster, Settings, names
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.processes import Process, command_lines
from ckpt_service.rank.checkpointer import JoinedCheckpointer
from ckpt_service.rank.rank import Rank
from ckpt_service.rank.saving.states import SaveState
from ckpt_service.rank.states import RankState
from tests.support import local
from tests.support.counting import Counting, steps_in
from tests.support.forks import statuses_of
from tests.support.stores.gated import Gate
from tests.support.waiting import until


class Private(InProcessTransport):
    def connect(self, cluster, host):
        return Cluster("", is_private=True)


class Job:
    def __init__(self, gate, linger_s=120):
        options = {"schedule": Schedule(memory_every_steps=1), "staging": Staging(linger_s=linger_s)}
        self.gate = gate
        self.counting = Counting()
        self.transport = Private()
        settings = Settings.of(gate.url, storage_options=gate.options, **options)
        self.ckpt = JoinedCheckpointer(Rank.join(self.transport, settings, self.counting.state, None))
        self.restored = self.ckpt.restore()
        self.step = self.restored.step
        assert self.counting.steps() == {self.step}

    def train(self, steps):
        client = local.connect(self.gate.url)
        client._transport = self.transport
        for _ in range(steps):
            self.counting.step()
            self.step = self.ckpt.step(self.step + 1)
            self.ckpt.fence()
            until(lambda: client.status().snapshot_step == self.step)

    def train_until_stopped(self):
        while not self.ckpt.should_stop:
            self.counting.step()
            self.step = self.ckpt.step(self.step + 1)


def custodians(gate):
    key = names.run_key(gate.url)
    return [pid for pid, line in command_lines() if custodian.__name__ in line and key in line[-1]]


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path))
    for pid in custodians(gate):
        Process(pid).kill()


def ended_by(ending, gate, steps=3, linger_s=120):
    """Run a job that trains, and then ends so. Returns its status."""
    return statuses_of(_run, ending, gate, steps, linger_s)[0]


def _run(ending, gate, steps, linger_s):
    del os.environ["TEST_MARK"]  # its custodians may stay
    job = Job(gate, linger_s)
    job.train(steps)
    assert custodians(gate)
    ending(job)


def resumed(gate):
    job = Job(gate)
    job.ckpt.close()
    return job.restored.step, job.restored.tier


def killed(job):
    os.kill(os.getpid(), signal.SIGKILL)


def killed_with_its_buffers_overwritten(job):
    job.ckpt.save(job.step).wait()
    job.train(2)
    arena = Arena.attach(job.ckpt._rank.session.keeper.pool.handle)
    for buffer in range(8):
        arena.view(buffer, 64)[:] = b"\xff" * 64
    killed(job)


def raising(job):
    with job.ckpt:
        raise ValueError


def raising_with_a_close_in_finally(job):
    try:
        raise ValueError
    finally:
        job.ckpt.close()


def exiting_in_its_own_handler(job):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with job.ckpt:
        signal.raise_signal(signal.SIGTERM)


def exiting_with_a_failure(job):
    sys.exit(3)


def signalled_while_storage_fails(job):
    job.gate.fail()
    os.kill(os.getpid(), signal.SIGTERM)
    with job.ckpt:
        job.train_until_stopped()


def closed(job):
    job.ckpt.close()


def signalled(job):
    os.kill(os.getpid(), signal.SIGTERM)
    with job.ckpt:
        job.train_until_stopped()


def interrupted(job):
    with pytest.raises(KeyboardInterrupt), job.ckpt:
        raise KeyboardInterrupt


def saved_and_left_open(job):
    job.ckpt.save(job.step)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (killed, -signal.SIGKILL),
        (raising, 1),
        (raising_with_a_close_in_finally, 1),
        (exiting_in_its_own_handler, 0),
        (exiting_with_a_failure, 3),
        (signalled_while_storage_fails, -signal.SIGTERM),
    ],
)
def test_after_a_failure_the_next_job_resumes_from_memory(gate, ending, status):
    assert ended_by(ending, gate) == status
    gate.open()
    step, tier = resumed(gate)
    assert step >= 3 and tier == "memory"
    until(lambda: not custodians(gate))


@pytest.mark.parametrize(
    ("ending", "status"), [(closed, 0), (signalled, -signal.SIGTERM), (interrupted, 0), (saved_and_left_open, 0)]
)
def test_a_job_that_was_meant_to_end_leaves_nothing(gate, ending, status):
    assert ended_by(ending, gate) == status
    until(lambda: not custodians(gate))


def test_snapshots_outlast_a_job_that_dies_before_its_first_and_go_with_the_first_of_a_later_one(gate):
    ended_by(killed, gate)
    (first,) = custodians(gate)
    ended_by(killed, gate, steps=0)
    until(lambda: custodians(gate) == [first])

    job = Job(gate)
    assert (job.step, job.restored.tier) == (3, "memory")
    arena = next(f"/proc/{first}/fd/{fd}" for fd in os.listdir(f"/proc/{first}/fd") if int(fd) > 2)
    held = os.stat(arena).st_blocks
    job.train(1)
    until(lambda: len(job.transport.names(names.keeper_prefix(gate.url, with_memory=True))) == 1)
    assert os.stat(arena).st_blocks < held
    job.ckpt.close()
    until(lambda: not custodians(gate))


def test_snapshots_go_after_linger_s(gate):
    ended_by(killed, gate, linger_s=0.5)
    until(lambda: not custodians(gate))
    assert resumed(gate) == (0, None)


def test_a_live_jobs_buffers_are_left_alone(gate):
    first = Job(gate)
    first.train(2)
    (own,) = custodians(gate)
    assert resumed(gate) == (0, None)
    until(lambda: custodians(gate) == [own])
    first.ckpt.close()


def test_a_snapshot_that_has_rotted_in_custody_is_passed_over(gate):
    ended_by(killed_with_its_buffers_overwritten, gate, steps=1)
    assert resumed(gate) == (1, "storage")


def test_a_second_ctrl_c_ends_the_close_and_the_staged_save_still_commits(tmp_path, request):
    gate, job = Gate(tmp_path), Counting()
    services = set(local.TRANSPORT.names(""))
    is_heard = threading.Event()

    def interrupt_once(*_):
        if not is_heard.is_set():
            is_heard.set()
            raise KeyboardInterrupt

    def press_again():
        until(lambda: ckpt._rank.saver.blocked_time.is_running and ckpt._rank.state is RankState.CLOSED)
        # Python misses a signal that comes just as it begins to wait for a lock.
        while not is_heard.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, interrupt_once)  # a suite in the background may have been told to ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    ckpt = local.Checkpointer(gate.url, job.state, storage_options=gate.options)
    with gate.holding(), ThreadPoolExecutor(1) as user:
        job.step()
        ckpt.save(1)._job.wait_past(SaveState.COPYING)
        user.submit(press_again)
        with pytest.raises(KeyboardInterrupt), ckpt:
            raise KeyboardInterrupt
        assert list_checkpoints(gate.url) == []
    until(lambda: set(local.TRANSPORT.names("")) <= services)
    assert steps_in(load(gate.url)) == {1}
