"""A TrainerGroup gets over failures, on a cluster of several nodes and on one."""

import functools
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from ckpt_service import CheckpointError, Schedule, Staging, TrainerGroup, connect, list_checkpoints, load
from ckpt_service.actors.group.membership import Membership
from ckpt_service.actors.service.metrics import FIGURES
from tests.support.cluster.elastic import Tally, assert_same_as_unbroken, check_samples, pid_of, steps_taken, training
from tests.support.cluster.metrics import scrape_until
from tests.support.cluster.nodes import SLOT, Nodes, actors, unended_actors
from tests.support.processes import in_a_process_of_its_own, run, started, starts_a_cluster
from tests.support.stores.gated import Gate
from tests.support.waiting import until

pytestmark = pytest.mark.slow

EVERY_STEP = Schedule(memory_every_steps=1)


def group_on_nodes(gate, workers):
    options = {"resources_per_worker": SLOT, "schedule": EVERY_STEP, "storage_options": gate.options, "use_gpu": False}
    return TrainerGroup(functools.partial(Tally, gate.folder), gate.url, workers=workers, heartbeat_s=10, **options)


def node_of(gate, rank):
    return actors()[psutil.Process(pid_of(gate.folder, rank))]


@pytest.mark.soak
@in_a_process_of_its_own
def test_a_killed_worker_and_a_wait_for_the_minimum_end_bit_identical(tmp_path):
    gate = Gate(Path(tmp_path))
    with Nodes(2) as nodes:
        with group_on_nodes(gate, 2) as group:
            group.save()
            with training(group, gate.url) as live:
                live.settled(2)
                survivor = pid_of(tmp_path, 1)
                os.kill(pid_of(tmp_path, 0), signal.SIGKILL)
                # If the new worker is slow to start, the snapshot is made durable during this wait too.
                commits = live.settled(2, recoveries=1).commits
                assert commits in (1, 2) and survivor in (pid_of(tmp_path, 0), pid_of(tmp_path, 1))

                nodes.lose(node_of(gate, 1))
                durable = live.until(lambda status: status.commits == commits + 1).latest
                check_samples(load(gate.url), durable.step)
                nodes.add()
                live.settled(2, recoveries=2)
            killed, lost = live.result.recoveries
            assert (killed.tier, killed.world_size, lost.step) == ("memory", 2, durable.step)
            assert killed.steps_lost <= 2 and lost.steps_lost <= 2 and "rank 0" in killed.cause

            status = group.status()
            assert (status.commits, status.failed_saves) == (commits + 2, 0), status
            wanted = {"latest_step": live.result.step, "workers": 2, "recoveries": 2, "failed_saves": 0}
            wanted["commits"] = status.commits
            labels = scrape_until(
                nodes.metrics_port,
                get_auth_headers_if_auth_enabled({}),
                lambda values: values.keys() == FIGURES.keys() and wanted.items() <= values.items(),
            )
            assert f'run="{gate.url}"' in labels["step"]
            broken = group.call("whole")[0]
        with group_on_nodes(gate, 2) as group:
            assert_same_as_unbroken(broken, group, live.result.step)


@pytest.mark.soak
@pytest.mark.timeout(600)
@in_a_process_of_its_own
def test_a_group_shrinks_and_grows_as_nodes_are_lost_added_drained_and_frozen(tmp_path):
    gate = Gate(Path(tmp_path))
    with Nodes(3) as nodes, group_on_nodes(gate, (1, 3)) as group, training(group, gate.url) as live:
        live.settled(3)
        gate.cut_off()
        nodes.lose(node_of(gate, 0))
        shrunk = live.settled(2, recoveries=1).recoveries[0]
        assert (shrunk.tier, shrunk.world_size, shrunk.steps_lost <= 2) == ("memory", 2, True)
        gate.open()

        before = len(steps_taken(tmp_path))
        nodes.add()
        live.settled(3)
        nodes.drain(node := node_of(gate, 1))
        status = live.settled(2)
        taken = steps_taken(tmp_path)[before:]
        assert taken == list(range(taken[0], taken[-1] + 1))
        assert (len(status.recoveries), status.commits) == (1, 1)
        until(lambda: node not in actors().values())

        frozen = psutil.Process(pid_of(tmp_path, 1))
        frozen.suspend()
        thawed = live.settled(recoveries=2).recoveries[1]
        assert (thawed.tier, thawed.cause) == ("memory", "the worker of rank 1 was silent for 10 s")
        assert not frozen.is_running()

        live.settled(2)
        saved = connect(gate.url).save()
        live.until(lambda now: now.snapshot_step > saved.step + 3)
        nodes.lose(node_of(gate, 0), node_of(gate, 1))
        nodes.add()
        fallen = live.settled(1, recoveries=3).recoveries[2]
        assert (fallen.tier, fallen.step) == ("storage", saved.step)
    check_samples(load(gate.url), live.result.step)


def test_spares_take_over_again_and_again_and_resizing_loses_no_step(nothing_left, tmp_path, device, placed):
    task, rounds = functools.partial(Tally, tmp_path), 3 if device == "cuda" else 1
    with TrainerGroup(task, url := tmp_path / "run", workers=2, spares=1, schedule=EVERY_STEP, **placed) as group:
        group.save()
        step, allocated = 0, []
        for _ in range(rounds):
            step, victims = step + 12, [pid_of(tmp_path, 1)]

            def kill_once(now, _, victims=victims, at=step - 8):
                if now >= at and victims:
                    os.kill(victims.pop(), signal.SIGKILL)

            (recovery,) = group.train(step, on_progress=kill_once).recoveries
            assert (recovery.tier, recovery.world_size, recovery.steps_lost <= 2) == ("memory", 2, True)
            allocated.append(group.call("allocated")[0])
        assert max(allocated) - min(allocated) < 1 << 20
        assert_same_as_unbroken(group.call("whole")[0], group, step)
        for size in (3, 1):
            group.resize(size)
            assert (len(group.call("pid")), group.status().step) == (size, step)
            step = group.train(step + 2).step
        assert connect(url).save().step == step  # an idle group is at a boundary
        assert connect(url).restore(step=step - 2).step == group.status().step == step - 2
    check_samples(load(url), step - 2)


class Hangs(Tally):
    def step(self, ctx):
        if ctx.step == 3 and ctx.rank == 1 and not (self.folder / "hung").exists():
            (self.folder / "hung").touch()
            threading.Event().wait()
        return super().step(ctx)


def test_a_rank_that_hangs_in_its_step_is_dropped_at_the_deadline(nothing_left, tmp_path, placed):
    limits = {"step_timeout_s": 10, "heartbeat_s": 8, "schedule": EVERY_STEP}
    with TrainerGroup(
        functools.partial(Hangs, tmp_path), tmp_path / "run", workers=(1, 2), **limits, **placed
    ) as group:
        (recovery,) = group.train(5).recoveries
    assert (recovery.cause, recovery.step) == ("step 3 did not end within step_timeout_s=10", 2)
    check_samples(load(tmp_path / "run"), 5)


class AbortsLate(Tally):
    def setup(self, ctx):
        if not hasattr(Membership, "abort_now"):
            Membership.abort_now = Membership.abort
            Membership.abort = lambda *args: (time.sleep(5), Membership.abort_now(*args))
        return super().setup(ctx)

    def step(self, ctx):
        if ctx.step == 3 and ctx.rank == 1 and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(ctx)


@pytest.mark.gpu
def test_a_survivor_keeps_its_process_when_nccls_watchdog_sees_the_error_first(nothing_left, tmp_path):
    options = {"workers": (1, 2), "schedule": EVERY_STEP, "resources_per_worker": {"GPU": 0.25}}
    with TrainerGroup(functools.partial(AbortsLate, tmp_path), tmp_path / "run", **options) as group:
        survivor = group.call("pid")[0]
        assert len(group.train(5).recoveries) == 1
        assert group.call("pid")[0] == survivor


class AbortsAgain(Tally):
    def step(self, ctx):
        if ctx.step == 3 and ctx.rank == 1 and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if ctx.step == 4:  # as a call for the first generation would, whose thread was held up
            gc.unfreeze()  # or the collector would not list it
            (membership,) = (item for item in gc.get_objects() if type(item) is Membership)
            membership.abort(0, ())
        return super().step(ctx)


@pytest.mark.soak
def test_an_abort_that_is_held_up_does_not_end_the_next_generation(nothing_left, tmp_path, placed):
    options = {"workers": 2, "schedule": EVERY_STEP, **placed}
    with TrainerGroup(functools.partial(AbortsAgain, tmp_path), tmp_path / "run", **options) as group:
        assert len(group.train(5).recoveries) == 1


def drive(folder):
    options = {"schedule": EVERY_STEP, "staging": Staging(linger_s=120), "use_gpu": False}
    return TrainerGroup(functools.partial(Tally, folder), f"{folder}/run", workers=1, **options)


@pytest.mark.soak
def test_a_new_driver_resumes_from_memory_and_the_orphans_go(nothing_left, tmp_path):
    def has_snapshots():
        with suppress(CheckpointError):
            return connect(tmp_path / "run").status().snapshot_step

    code = f"from tests.cluster.test_elastic import drive; drive({str(tmp_path)!r}).train(10**9)"
    before = unended_actors().keys()
    with started(sys.executable, "-c", code, env={"RAY_ADDRESS": ray.get_runtime_context().gcs_address}) as driver:
        step = until(has_snapshots, 120)
        driver.kill()
    with drive(tmp_path) as group:
        assert (group.restored.tier, group.restored.step >= step) == ("memory", True)
        result = group.train(group.restored.step + 2)
    until(lambda: unended_actors().keys() <= before, 90)
    check_samples(load(tmp_path / "run"), result.step)
    assert len(list_checkpoints(tmp_path / "run")) == 1


def test_the_wait_for_workers_has_a_deadline(nothing_left, tmp_path):
    taken = ray.util.placement_group([{"CPU": 8}])
    taken.wait()
    with pytest.raises(CheckpointError, match=r"only 0 of the 2 workers of 1 CPU .* capacity_timeout_s=1"):
        TrainerGroup(Tally, tmp_path, workers=2, capacity_timeout_s=1, use_gpu=False)
    ray.util.remove_placement_group(taken)


@pytest.mark.soak
@pytest.mark.timeout(600)
@starts_a_cluster
def test_a_short_soak():
    assert "each sample was used once" in run(sys.executable, "-m", "tests.soak", "--kills=4").stdout
