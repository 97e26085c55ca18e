"""Snapshots in a user's own loop: what they survive, and when they must not be served."""

import os
import shutil
import signal
from collections import Counter

import psutil
import pytest
import torch
from hypothesis import given, strategies as st

import ckpt_service
from ckpt_service import CheckpointError, Schedule, Staging, list_checkpoints, load
from ckpt_service.protocol.coordinator.saving.snapshots import replica_ranks
from tests.support import zoo
from tests.support.counting import Counting, steps_in
from tests.support.local import Checkpointer, connect, keepers
from tests.support.stores.gated import Gate
from tests.support.waiting import until

EVERY_STEP = Schedule(memory_every_steps=1)


def train(ckpt, job, url, *steps):
    for step in steps:
        job.step()
        ckpt.step(step)
        ckpt.fence()
        until(lambda step=step: connect(url).status().snapshot_step == step)


def crash(ckpt):
    ckpt.__exit__(RuntimeError, None, None)


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=24))
def test_each_replica_is_on_another_node_and_the_load_is_as_even_as_can_be(nodes):
    replicas, largest = replica_ranks(nodes), max(Counter(nodes).values())
    if largest == len(nodes):
        assert replicas == [None] * len(nodes)
    else:
        assert all(nodes[rank] != nodes[other] for rank, other in enumerate(replicas))
        assert max(Counter(replicas).values()) == -(-largest // (len(nodes) - largest))


def test_a_new_job_reshards_the_snapshot_of_one_that_crashed(ranks, tmp_path):
    def first(rank):
        job = zoo.build(rank, "fsdp2")
        ckpt = Checkpointer(tmp_path, job.state, schedule=EVERY_STEP)
        for step in (1, 2, 3):
            job.train(step)
            ckpt.step(step)
            ckpt.fence()
            until(lambda step=step: connect(tmp_path).status().snapshot_step == step)
        whole = job.whole()
        crash(ckpt)
        return whole

    def second(rank):
        job = zoo.build(rank, "fsdp1", seed=5)
        with Checkpointer(tmp_path, job.state, schedule=EVERY_STEP) as ckpt:
            restored, whole = ckpt.restore(), job.whole()
            ckpt.step(4)
            until(lambda: len(keepers(tmp_path)) == rank.size)  # the old ones are of no more use
            torch.distributed.barrier()
        return restored.step, restored.tier, whole

    saved = ranks(3, first)[0]
    for step, tier, whole in ranks(2, second):
        assert (step, tier) == (3, "memory")
        zoo.assert_same(whole, saved)
    assert list_checkpoints(tmp_path) == ranks(2, lambda _: keepers(tmp_path))[0] == []


def test_a_rank_that_ends_well_after_another_has_failed_leaves_its_snapshot(cpu_ranks, tmp_path):
    """So it goes with a program whose own handler exits, when its launcher signals the survivors."""

    def scenario(rank):
        job = Counting(rank.mesh(2))
        ckpt = Checkpointer(tmp_path, job.state, schedule=EVERY_STEP)
        train(ckpt, job, tmp_path, 1, 2)
        for turn in range(2):
            torch.distributed.barrier()
            if rank.number == turn:
                ckpt.close() if turn else crash(ckpt)
        job = Counting(rank.mesh(2))
        with Checkpointer(tmp_path, job.state, schedule=EVERY_STEP) as ckpt:
            restored = ckpt.restore()
            train(ckpt, job, tmp_path, 3)
            until(lambda: len(keepers(tmp_path)) == 2)
            torch.distributed.barrier()
        return restored.step, job.steps()

    assert cpu_ranks(2, scenario) == [(2, {3})] * 2


def test_a_stale_snapshot_is_never_served_and_orphans_go_after_linger_s(tmp_path):
    url = tmp_path / "run"

    def resume(**options):
        job = Counting()
        ckpt = Checkpointer(url, job.state, schedule=EVERY_STEP, **options)
        restored = ckpt.restore()
        assert job.steps() == {restored.step}
        return ckpt, job, (restored.step, restored.tier)

    ckpt, job, _ = resume()
    train(ckpt, job, url, 1)
    first = ckpt.save(1).wait()
    train(ckpt, job, url, 2, 3, 4)
    ckpt.restore(first.path)
    crash(ckpt)
    ckpt, job, found = resume()
    assert found == (1, "storage")
    train(ckpt, job, url, 2)
    crash(ckpt)

    shutil.rmtree(url)
    assert keepers(url)
    ckpt, job, found = resume(staging=Staging(linger_s=1))
    assert found == (0, None)
    train(ckpt, job, url, 1)
    crash(ckpt)
    until(lambda: not keepers(url))


def test_a_stuck_upload_holds_no_snapshot_back_and_keeps_its_own_step(tmp_path):
    gate, job = Gate(tmp_path), Counting()
    schedule, staging = Schedule(every_steps=2, memory_every_steps=1), Staging(host_bytes=1 << 20)
    ckpt = Checkpointer(gate.url, job.state, schedule=schedule, staging=staging, storage_options=gate.options)
    with ckpt, gate.holding():
        train(ckpt, job, gate.url, *range(1, 90))  # more than there are buffers
        assert list_checkpoints(gate.url) == []
    assert [(info.step, steps_in(load(info.path))) for info in list_checkpoints(gate.url)] == [(2, {2}), (89, {89})]


def test_damage_in_memory_falls_back_to_storage(tmp_path):
    job = Counting()
    with Checkpointer(tmp_path, job.state, schedule=EVERY_STEP) as ckpt:
        train(ckpt, job, tmp_path, 1)
        ckpt.save(1).wait()
        train(ckpt, job, tmp_path, 2)
        assert (ckpt.restore().tier, job.steps()) == ("memory", {2})
        for buffer in ckpt._rank.session.keeper.pool._ready.values():
            buffer[7] ^= 1
        restored = ckpt.restore()
        assert (restored.step, restored.tier, job.steps()) == (1, "storage", {1})
        assert "damaged snapshot" in restored.notes[0]


def test_a_budget_that_is_too_small_says_what_it_needs_and_that_is_enough(tmp_path):
    state = {"weights": torch.ones(100_000)}

    def snapshots(host_bytes, steps):
        with Checkpointer(tmp_path, state, schedule=EVERY_STEP, staging=Staging(host_bytes=host_bytes)) as ckpt:
            for step in steps:
                ckpt.step(step)
            until(lambda: connect(tmp_path).status().snapshot_step == steps[-1])

    with pytest.raises(CheckpointError, match=r"need Staging\(host_bytes=\d+\)") as caught:
        snapshots(1 << 20, range(1, 10**6))
    snapshots(int(str(caught.value).split("host_bytes=")[1].split(")")[0]), range(1, 6))


def test_a_keeper_that_dies_under_a_save_fails_it_on_every_rank_and_the_next_works(cpu_ranks, tmp_path):
    gate = Gate(tmp_path)
    gate.hold()

    def scenario(rank):
        job = Counting(rank.mesh(rank.size))
        with ckpt_service.Checkpointer(gate.url, job.state, storage_options=gate.options) as ckpt:  # with processes
            pending = ckpt.save(0)
            ckpt.fence()
            torch.distributed.barrier()
            if rank.number == 1:
                keeper = psutil.Process(ckpt._rank.session.keeper.process.pid)
                os.kill(keeper.pid, signal.SIGKILL)
                until(lambda: not keeper.is_running())
                gate.open()
            with pytest.raises(CheckpointError, match="keeper of rank 1"):
                pending.wait()
            job.step()
            ckpt.save(1).wait()

    cpu_ranks(2, scenario)
    assert [steps_in(load(info.path)) for info in list_checkpoints(gate.url)] == [{1}]
