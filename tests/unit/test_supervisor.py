"""How a group gets over failures, with scripted workers on a virtual clock."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from ckpt_service import CheckpointError, Restored, Schedule
from ckpt_service.actors.group import supervisor as module
from ckpt_service.actors.group.fleet import Limits
from ckpt_service.actors.group.reach import hosts_to_leave_out
from ckpt_service.actors.group.supervisor import Supervisor
from ckpt_service.actors.group.trainer import Heartbeat, Trained
from ckpt_service.actors.group.workers import LostError
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.settings import Settings
from tests.support.clock import Sleepless

LIMITS = Limits(heartbeat_s=30, step_timeout_s=600, capacity_timeout_s=1800, max_retries=2)


@dataclass(eq=False)
class Worker:
    ready_at: float = 0
    beat: Heartbeat | None = None
    is_draining: bool = False
    end: str | None = None


class Cluster:
    """Plays the fleet. Each of the `script`'s functions plays one call to train, and may raise."""

    minimum, maximum, resources, last_end, has_too_few_nodes, reserves_too_much = 2, 3, {"CPU": 1}, None, False, False
    stranger = None  # a worker with which no group forms

    def __init__(self, clock):
        self.clock, self.workers, self.script, self.step, self.calls = clock, [Worker(), Worker()], [], 0, []

    def poll(self, may_start=True):
        return module._POLL_S

    def best(self, members, with_draining=False):
        return [worker for worker in self.workers if worker.ready_at <= self.clock.monotonic()]

    def can_connect(self, chosen, members):
        return True

    def leave_out(self, workers, why):
        for worker in workers:
            worker.ready_at = self.clock.monotonic() + 30

    def trim(self, members):
        pass

    def form(self, _, members, generation):
        def run(method, *args):
            self.calls.append(method.__name__)
            return [Restored(max(0, self.step - 1), "memory:", "memory")]

        def set_up(_):
            if self.stranger in members:
                raise LostError("rank 2 failed: it cannot connect")

        group = SimpleNamespace(members=members, generation=generation, run=run, set_up=set_up, culprit=None)
        group.dismiss = lambda _: [Heartbeat(self.step, False, None, None)]
        group.train = lambda _, on_poll: self.script.pop(0)(members, on_poll)
        return group

    def dies_at(self, step, back_after_s=0):
        def train(members, _):
            self.step, self.workers[0] = step, Worker(self.clock.monotonic() + back_after_s)
            raise LostError("the worker of rank 0 died")

        return train


def ends(*_):
    return Trained(99, {}, "a checkpoint", False)


@pytest.fixture
def group(monkeypatch, tmp_path):
    cluster, transport = Cluster(clock := Sleepless(base=lambda: 0)), InProcessTransport()
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "Workers", cluster.form)
    launch = SimpleNamespace(coordinator="job", settings=Settings.of(tmp_path, Schedule()))
    supervisor = Supervisor(transport, launch, cluster, LIMITS)
    supervisor._form()
    cluster.calls.clear()
    yield supervisor, cluster
    supervisor.coordinator.endpoint.stop()


def test_a_recovery_waits_for_the_minimum_and_is_recorded(group):
    supervisor, cluster = group
    cluster.script = [cluster.dies_at(7, back_after_s=100), ends]
    assert supervisor.train(99, None).step == 99
    (recovery,) = supervisor.recoveries
    assert (recovery.step, recovery.steps_lost, recovery.world_size, round(recovery.seconds)) == (6, 1, 2, 100)


def test_only_failures_with_no_progress_between_them_count(group):
    supervisor, cluster = group
    cluster.script = [cluster.dies_at(step) for step in (5, 5, 9, 9, 12, 12, 11)]
    with pytest.raises(CheckpointError, match="failed 3 times without getting further: the worker of rank 0 died"):
        supervisor.train(99, None)
    assert len(supervisor.recoveries) == 6


def test_the_wait_for_the_minimum_ends_at_its_deadline(group):
    supervisor, cluster = group
    cluster.script = [cluster.dies_at(7, back_after_s=10**6)]
    with pytest.raises(CheckpointError, match=r"only 1 of the 2 workers .* capacity_timeout_s=1800"):
        supervisor.train(99, None)
    assert round(cluster.clock.monotonic()) == 1800


@pytest.mark.parametrize(("is_held_up", "after_s"), [(False, 601), (True, 1801)])
def test_a_stuck_step_is_a_failure_and_a_save_excuses_it_for_a_while(group, is_held_up, after_s):
    def hangs(members, on_poll):
        members[0].beat = Heartbeat(4, is_held_up, None, None)
        on_poll(0)
        while True:
            cluster.clock.sleep(1)
            on_poll(1)

    supervisor, cluster = group
    cluster.script = [hangs, ends]
    supervisor.train(99, None)
    assert supervisor.recoveries[0].cause == "step 5 did not end within step_timeout_s=600"
    assert cluster.clock.monotonic() == after_s


def test_a_group_holds_its_state_before_it_grows_and_that_is_no_recovery(group):
    supervisor, cluster = group
    cluster.workers.append(Worker())
    cluster.script = [lambda *_: Trained(5, {}, None, False), ends]
    supervisor.train(99, None)
    assert (cluster.calls, len(supervisor.workers.members), supervisor.recoveries) == (["hold", "recover"], 3, [])


def test_failing_to_grow_again_and_again_uses_up_no_retry(group):
    def pauses(*_):
        cluster.clock.sleep(60)
        return Trained(0, {}, None, False)

    supervisor, cluster = group
    cluster.stranger = Worker()
    cluster.workers.append(cluster.stranger)
    cluster.script = [pauses] * 5 + [ends]
    assert supervisor.train(99, None).step == 99
    assert [recovery.world_size for recovery in supervisor.recoveries] == [2] * 5


@pytest.mark.parametrize(
    ("cuts", "present", "left_out"),
    [([], "ab", ""), (["ac", "ca"], "ab", "c"), (["ab", "ac"], "abc", "a"), (["ab", "ac"], "a", "bc")],
)
def test_the_hosts_that_a_group_does_without_are_newcomers_or_the_worst_connected(cuts, present, left_out):
    assert hosts_to_leave_out(cuts, present) == set(left_out)
