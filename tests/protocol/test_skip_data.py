"""Keys that a restore does not take back: in a live job, after a crash, and with no job at all."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from ckpt_service import CheckpointError, ElasticSampler, Keep, PerRank, Schedule, list_checkpoints
from ckpt_service.cli.commands import restore as restore_command
from ckpt_service.protocol.coordinator.reporting import recorder
from tests.support.local import Checkpointer, connect
from tests.support.offline import command
from tests.support.troubled import Troubled
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("no_save_is_deferred")

EVERY_10 = Schedule(every_steps=10)


def resumed(url, **options):
    """Give the step and the loader's position with which a new job starts."""
    job = Troubled()
    with Checkpointer(url, job.state, keep=Keep(last=2)) as ckpt:
        step = ckpt.restore(**options).step
    assert len(job.batches) == step
    return step, job.loader.position


def diverged_run(url):
    """Steps 10 and 20 are good, and 30 has diverged."""
    job = Troubled(nans={25})
    diverging = pytest.raises(CheckpointError, match="step 30 has diverged")
    with diverging, Checkpointer(url, job.state, schedule=EVERY_10) as ckpt:
        job.train(ckpt, 0, 30)


def damage(url, step):
    for file in url.glob(f"checkpoints/*-step-{step}/rank-*"):
        file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))


def test_it_outlasts_any_number_of_crashes_until_a_step_is_asked_for_without_it(url):
    job = Troubled()
    with Checkpointer(url, job.state, schedule=EVERY_10) as ckpt:
        job.train(ckpt, 0, 27)
        restored = ckpt.restore(step=20, skip_data="loader")
    assert (restored.step, restored.notes, len(job.batches), job.loader.position) == (20, [], 20, 27)
    assert [resumed(url) for _ in range(3)] == [(20, 27)] * 3
    assert resumed(url, step=20) == resumed(url) == (20, 20)


def test_a_later_checkpoint_has_its_own_and_a_fallback_past_that_skips_again(tmp_path):
    job = Troubled()
    with Checkpointer(tmp_path, job.state, schedule=EVERY_10, keep=Keep(last=2)) as ckpt:
        job.train(ckpt, 0, 17)
        job.train(ckpt, ckpt.restore(skip_data=["loader"]).step, 20)
    assert resumed(tmp_path) == (20, 27)
    damage(tmp_path, 20)
    assert resumed(tmp_path) == (10, 17)


def test_it_goes_with_a_snapshot_and_with_the_checkpoint_before_that(tmp_path):
    job, options = Troubled(), {"schedule": Schedule(every_steps=10, memory_every_steps=4)}
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, job.state, **options) as ckpt:
        job.train(ckpt, 0, 15)
        assert ckpt.restore(skip_data=["loader"]).step == 12
        raise ZeroDivisionError
    job = Troubled()
    with Checkpointer(tmp_path, job.state, **options) as ckpt:
        restored = ckpt.restore()
    assert (restored.step, restored.tier, job.loader.position) == (12, "memory", 15)
    assert resumed(tmp_path) == (10, 15)


def test_every_kind_of_data_comes_back_as_it_was_and_tensors_in_place(tmp_path, device):
    def state_at(number):
        sampler = ElasticSampler(50, batch_size=2)
        batches = sampler.batches(DataLoader(range(50), batch_sampler=sampler))
        for _ in range(number):
            next(batches)
        data = {"seen": torch.full((2, 3), number, device=device).t(), "files": [f"shard-{number}"], "sampler": sampler}
        generator = torch.Generator().manual_seed(number)
        return {"weight": torch.full((1,), number), "data": data, "own": PerRank(generator), "count": number}

    state = state_at(1)
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1).wait()
        state.update(state_at(2))
        ckpt.restore(skip_data=["data", "own", "count"])
    state = state_at(0)
    seen = state["data"]["seen"]
    with Checkpointer(tmp_path, state) as ckpt:
        assert ckpt.restore().notes == []
    assert state["data"]["seen"] is seen and seen.tolist() == [[2, 2]] * 3
    assert (state["weight"].item(), state["count"], state["data"]["files"]) == (1, 2, ["shard-2"])
    assert (state["data"]["sampler"].state_dict()["position"], state["own"].value.initial_seed()) == (4, 2)


def _skip_on_each_rank(rank, url):
    state = {"weight": torch.ones(1), "own": PerRank(0)}
    with Checkpointer(url, state) as ckpt:
        ckpt.save(1).wait()
        state["own"].value = 10 + rank.number
        ckpt.restore(skip_data="own")
    state["own"].value = None
    with Checkpointer(url, state) as ckpt:
        ckpt.restore()
    return state["own"].value


def test_each_rank_gets_its_own_and_another_size_goes_through_on_resize(cpu_ranks, tmp_path):
    assert cpu_ranks(2, _skip_on_each_rank, str(tmp_path)) == [10, 11]
    state = {"weight": torch.ones(1), "own": PerRank(None, on_resize=lambda saved, *_: saved)}
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.restore()
    assert state["own"].value == [10, 11]


def test_a_new_job_takes_them_from_the_last_checkpoint_even_if_that_has_diverged(tmp_path):
    diverged_run(tmp_path)
    assert resumed(tmp_path, step=10, skip_data=["loader"]) == resumed(tmp_path) == (10, 30)


def test_an_operator_skips_data_in_a_live_job(tmp_path):
    job = Troubled()
    with Checkpointer(tmp_path, job.state, schedule=Schedule()) as ckpt, ThreadPoolExecutor() as pool:
        job.train(ckpt, 0, 3)
        ckpt.save(3).wait()
        asking = pool.submit(connect(tmp_path).restore, step=3, skip_data=["loader"])
        job.train(ckpt, 3, 10**9, until_jumps=1)
        assert asking.result().step == 3
    assert job.jumps == [(job.loader.position, 3)] and job.batches == [1, 2, 3]


def test_with_no_job_the_command_records_it_and_what_it_needs_is_kept(tmp_path):
    diverged_run(tmp_path)
    result = command("restore", tmp_path, "--step", 10, "--skip-data", "loader", "--json")
    assert json.loads(result)["step"] == 10
    job = Troubled(nans={31})
    diverging = pytest.raises(CheckpointError, match="step 20 has diverged")
    with diverging, Checkpointer(tmp_path, job.state, schedule=EVERY_10, keep=Keep(last=1)) as ckpt:
        job.train(ckpt, ckpt.restore().step, 20)
    assert job.state["batches"][9:12] == [10, 31, 32]
    assert resumed(tmp_path) == (10, 30)

    job = Troubled()
    with Checkpointer(tmp_path, job.state, schedule=EVERY_10, keep=Keep(last=1)) as ckpt:
        job.train(ckpt, ckpt.restore().step, 30)
    assert [(info.step, info.is_good) for info in list_checkpoints(tmp_path)] == [(20, False), (30, True)]


def test_damage_where_the_data_is_fails_loudly_until_the_operator_chooses_again(tmp_path):
    diverged_run(tmp_path)
    command("restore", tmp_path, "--skip-data", "loader")
    damage(tmp_path, 30)
    with pytest.raises(CheckpointError, match=r"takes loader from .*step-30, which is damaged"):
        resumed(tmp_path)
    assert [info.step for info in list_checkpoints(tmp_path) if info.is_good] == [10, 20]
    command("restore", tmp_path, "--step", 10, "--skip-data", "loader")
    assert resumed(tmp_path) == (10, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 30], "step 30 has diverged, with NaN or an infinity in model.weight. The good ones are"),
        (["--step", 15], "has no checkpoint of step 15"),
        (["--step", 10, "--skip-data", "loder"], "has no loder; it has model"),
        (["--step", 10, "--skip-data", "model"], "cannot list model"),
        (["--only", "model"], "only --step and --skip-data can be recorded"),
    ],
)
def test_the_command_refuses_what_the_next_job_could_not_do(tmp_path, arguments, message):
    diverged_run(tmp_path)
    assert message in command("restore", tmp_path, *arguments, status=1)
    assert resumed(tmp_path) == (20, 20)


def test_the_command_leaves_a_live_job_alone_that_it_cannot_reach(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 0.02)
    job = Troubled()
    with Checkpointer(tmp_path, job.state) as ckpt:
        ckpt.save(1).wait()
        record = tmp_path / "records/000001"
        until(record.exists)

        def until_written_again(_):
            before = record.read_bytes()
            until(lambda: record.read_bytes() != before)

        monkeypatch.setattr(restore_command, "time", SimpleNamespace(time=time.time, sleep=until_written_again))
        assert "one is writing to it" in command("restore", tmp_path, "--step", 1, status=1)
        assert ckpt.save(2).wait().step == 2
