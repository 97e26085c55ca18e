"""Requests from another process to a live job, and saves by the clock."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
import torch

from ckpt_service import Checkpointer, CheckpointError, Schedule, connect, list_checkpoints, load
from ckpt_service.protocol import names
from tests.support.cluster.nodes import actor_named, crash
from tests.support.counting import Counting, steps_in
from tests.support.processes import started
from tests.support.stores.gated import Gate
from tests.support.waiting import until


def uneven_loop(rank, url, options):
    job = Counting(rank.mesh(rank.size))
    with Checkpointer(url, job.state, **options) as ckpt:
        step = ckpt.restore().step
        while not ckpt.should_stop:
            job.step()
            time.sleep(0.01 + 0.0005 * rank.number + 0.05 * (step % 16 == 5 * rank.number))
            step = ckpt.step(step + 1)
            assert job.steps() == {step}
    return step


def client_of(url):
    def job_is_found():
        with suppress(CheckpointError):
            return connect(url)

    return until(job_is_found, 120)


@contextmanager
def live(cpu_ranks, size, url, **options):
    """Gives a client of a job on other processes, and stops that."""
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(cpu_ranks, size, uneven_loop, url, options)
        client = client_of(url)
        try:
            yield client
        finally:
            last = client.stop()
            assert job.result() == [last.step] * size
    assert steps_in(load(url)) == {last.step}


@pytest.mark.slow
@pytest.mark.soak
def test_fifty_requests_each_act_on_one_step_of_ranks_that_are_far_apart(cpu_ranks, tmp_path):
    saved = []
    with live(cpu_ranks, 3, tmp_path) as client:
        for number in range(49):
            if number % 3 < 2:
                saved.append(client.save(kind="local" if number % 2 else "sharded"))
            else:
                target = saved[number // 6]
                assert client.restore(target.path).step == target.step
                assert steps_in(load(tmp_path)) == {target.step}
        status = client.status()
        assert (status.state, status.world_size, status.latest, status.commits) == ("running", 3, saved[-1], 33)
    assert list_checkpoints(tmp_path)[:-1] == saved
    assert [steps_in(load(info.path)) for info in saved] == [{info.step} for info in saved]


@pytest.mark.soak
def test_refusals_failures_and_dead_callers_leave_the_job_training(cpu_ranks, tmp_path):
    gate = Gate(tmp_path)
    torch.save({"model": {"weight": torch.zeros(2, 2)}}, tmp_path / "other.pt")
    with live(cpu_ranks, 2, gate.url, storage_options=gate.options) as client, ExitStack() as cleanup:
        refusals = {
            "no checkpoint to restore": client.restore,
            "no checkpoint of step 7": lambda: client.restore(step=7),
            r"other\.pt": lambda: client.restore(tmp_path / "other.pt"),
        }
        for message, request in refusals.items():
            with pytest.raises(CheckpointError, match=message):
                request()
        gate.fail()
        with pytest.raises(CheckpointError, match="the gate is shut"):
            client.stop()
        assert (client.status().failed_saves, client.status().state) == (1, "running")
        gate.open()

        cleanup.enter_context(gate.holding())
        code = f"import ckpt_service; ckpt_service.connect({gate.url!r}).save()"
        with started(sys.executable, "-c", code) as caller:
            until(gate.is_holding)
            caller.kill()
        (upload,) = client.status().uploads
        assert (upload.done_bytes, upload.total_bytes) == (0, 120)
        with ThreadPoolExecutor(4) as threads:
            saves = [threads.submit(connect(gate.url).save) for _ in range(4)]
            gate.open()
        steps = [upload.step, *sorted(save.result().step for save in saves)]
        assert [info.step for info in list_checkpoints(gate.url)] == steps == sorted(set(steps))
    with pytest.raises(CheckpointError, match="no live job has the run"):
        connect(gate.url)


@pytest.mark.slow
def test_timed_saves_are_agreed_and_go_on_when_the_coordinator_or_a_keeper_is_killed(cpu_ranks, tmp_path):
    def two_more_saves():
        count = len(list_checkpoints(tmp_path))
        until(lambda: len(list_checkpoints(tmp_path)) >= count + 2)

    with live(cpu_ranks, 2, tmp_path, schedule=Schedule(every_s=0.3)):
        for prefix in (names.coordinator_prefix(str(tmp_path)), names.keeper_prefix(str(tmp_path), False)):
            two_more_saves()
            crash(actor_named(prefix))
        two_more_saves()
    saved = list_checkpoints(tmp_path)
    assert [steps_in(load(info.path)) for info in saved] == [{info.step} for info in saved]


def test_going_on_with_the_old_count_after_a_remote_restore_is_an_error(cluster, tmp_path):
    with Checkpointer(tmp_path, Counting().state) as ckpt, ThreadPoolExecutor(1) as thread:
        ckpt.save(1).wait()
        request = thread.submit(connect(tmp_path).restore)
        with pytest.raises(CheckpointError, match=r"to step 1, but the loop has gone on .* step = ckpt.step"):
            for step in range(100, 10**9):
                ckpt.step(step)
        assert request.result().step == 1
