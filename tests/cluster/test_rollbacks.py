"""Rollbacks in a TrainerGroup and under Ray Train, on two real ranks."""

import functools

import pytest
from ray.train import CheckpointConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ckpt_service import Checkpointer, CheckpointError, Rollback, Schedule, TrainerGroup, load
from tests.support.cluster.ray_train_loop import troubled_loop
from tests.support.cluster.tasks import TroubledTask
from tests.support.troubled import Troubled

pytestmark = pytest.mark.slow

WATCH = Rollback(skip_data=["loader"], metric="loss")


def test_a_group_gets_past_a_nan_a_spike_a_death_just_after_and_a_nan_in_its_last_step(
    nothing_left, tmp_path, device, placed
):
    task = functools.partial(TroubledTask, tmp_path, nans={15}, harms={45}, after_rollback="kill")
    schedule = Schedule(every_steps=10, memory_every_steps=1)
    with TrainerGroup(task, tmp_path / "run", workers=2, schedule=schedule, rollback=WATCH, **placed) as group:
        (recovery,) = group.train(until_step=70).recoveries
        assert recovery.tier == "memory" and recovery.step <= 14
        group.call("poison_next")
        result = group.train(until_step=71)
        first, second = group.call("batches")
        assert group.restore(step=70, skip_data="loader").step == 70
        assert group.call("position") == [first[-1]] * 2
    assert result.checkpoint.is_good and load(result.checkpoint.path)["batches"] == first == second
    assert len(first) == 71 and first == sorted(set(first)) and not {15, 16, 45} & set(first)
    assert first[-1] == first[-2] + 2


@pytest.mark.soak
def test_a_snapshot_that_a_failing_group_stores_keeps_its_place_in_the_data(nothing_left, tmp_path):
    task = functools.partial(TroubledTask, tmp_path, nans={15}, after_rollback="raise")
    options = {"schedule": Schedule(memory_every_steps=1), "rollback": WATCH, "use_gpu": False}
    with TrainerGroup(task, tmp_path / "run", workers=2, **options) as group, pytest.raises(CheckpointError):
        group.train(until_step=30)
    job = Troubled()
    with Checkpointer(tmp_path / "run", job.state, read_only=True) as ckpt:
        assert 1 < ckpt.restore().step == len(job.batches) <= 14
    assert job.loader.position >= 17


@pytest.mark.soak
def test_ray_train_ends_with_a_checkpoint_that_has_seen_no_poisoned_batch(cluster, tmp_path):
    config = RunConfig(name="tried", storage_path=str(tmp_path), checkpoint_config=CheckpointConfig(num_to_keep=1))
    trainer = TorchTrainer(troubled_loop, scaling_config=ScalingConfig(num_workers=2), run_config=config)
    result = trainer.fit()
    batches = load(result.checkpoint)["batches"]
    assert result.metrics["step"] == len(batches) == 80
    assert batches == sorted(set(batches)) and not {15, 60} & set(batches)
