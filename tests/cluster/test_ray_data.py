"""Training from a Ray dataset under Ray Train and in a TrainerGroup, while workers die and come and go."""

import functools
import itertools
import os
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import torch.distributed as dist
from ray.train import DataConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ckpt_service import CheckpointError, Schedule, TrainerGroup, list_checkpoints, load, ray_train
from tests.support.cluster.nodes import SLOT, Nodes, actors, crash
from tests.support.cluster.shards import ROWS, Task, by_id, shuffled
from tests.support.processes import ROOT, in_a_process_of_its_own
from tests.support.waiting import until


@pytest.mark.slow
@pytest.mark.timeout(600)
@in_a_process_of_its_own
def test_the_example_sees_each_sample_once_through_a_killed_worker_and_a_shrink(tmp_path):
    folder = Path(tmp_path)
    example = runpy.run_path(str(ROOT / "examples/ray_train_data.py"))
    train_step = example["train_step"]
    faults = {13: signal.SIGKILL, 47: signal.SIGSTOP}  # an epoch is 33 steps on two workers

    has_ended = threading.Event()

    def faulty_step(model, optimizer, batch):
        loss = train_step(model, optimizer, batch)
        step = int(next(iter(optimizer.state.values()))["step"])
        if dist.get_rank() == 1 and step in faults and not (mark := folder / str(step)).exists():
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), faults[step])
        with (folder / f"steps-{dist.get_rank()}").open("a") as file:
            print(step, dist.get_world_size(), file=file)
        return loss

    def lose_the_stopped_workers_node():
        pid = until(lambda: has_ended.is_set() or ((folder / "47").exists() and (folder / "47").read_text()), 400)
        nodes.lose(*(node for process, node in actors().items() if str(process.pid) == pid))

    example["loop"].__globals__["train_step"] = faulty_step
    scaling = ScalingConfig(num_workers=(1, 2), resources_per_worker=SLOT, elastic_resize_monitor_interval_s=3600)
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "3"
    with Nodes(2) as nodes, ThreadPoolExecutor(1) as thread:
        thread.submit(lose_the_stopped_workers_node)
        try:
            result = example["fit"](tmp_path, scaling, rows=2049, epochs=2)
        finally:
            has_ended.set()
    assert load(result.checkpoint)["times_seen"].tolist() == [2] * 2049
    steps = [tuple(map(int, line.split())) for line in (folder / "steps-0").read_text().splitlines()]
    restarts = [now for before, now in itertools.pairwise(steps) if now[0] <= before[0]]
    (first, size), (second, smaller) = restarts
    assert (size, smaller) == (2, 1)
    assert 1 < first <= 13 and 34 < second <= 47
    assert list_checkpoints(f"{result.path}/ckpt-service")[-1].world_size == 1


@pytest.mark.slow
@pytest.mark.soak
def test_a_worker_of_ray_train_is_told_what_to_add_and_reads_a_validation_set_as_ever(cluster, tmp_path):
    def loop():
        for name, message in [("train", "dataset_config=ray.train"), ("valid", "not split"), ("test", "no dataset")]:
            with pytest.raises(CheckpointError, match=message):
                ray_train.dataset_shard(name)
        assert len(list(ray.train.get_dataset_shard("valid").iter_rows())) == 3

    datasets = {"train": ray.data.range(4), "valid": ray.data.range(3)}
    config = RunConfig(storage_path=str(tmp_path))
    TorchTrainer(loop, datasets=datasets, dataset_config=DataConfig(["train"]), run_config=config).fit()


@pytest.mark.slow
@pytest.mark.soak
def test_a_worker_of_ray_train_may_leave_out_only_a_shard_that_it_reads_whole(cluster, tmp_path):
    def loop():
        with ray_train.checkpointer({"count": 1}) as ckpt:
            shard = ray_train.dataset_shard("train")
            assert len(list(shard.iter_rows())) == 4
            ckpt.save(1).wait()
            next(iter(shard.iter_rows()))
            for call in (ckpt.step, ckpt.save):
                with pytest.raises(CheckpointError, match="'train' is in mid-epoch and not in the state"):
                    call(2)

    config = RunConfig(storage_path=str(tmp_path))
    result = TorchTrainer(loop, datasets={"train": ray.data.range(4)}, dataset_config=by_id(), run_config=config).fit()
    assert result.metrics["step"] == 1


def group_on(folder, deaths, **options):
    task = functools.partial(Task, folder, deaths)
    schedule = Schedule(every_steps=100, memory_every_steps=1)
    data = {"datasets": {"train": shuffled}, "dataset_config": by_id()}
    return TrainerGroup(task, folder / "run", schedule=schedule, **data, **options)


@pytest.mark.slow
def test_a_group_sees_each_row_once_through_recoveries_and_resizes(cluster, tmp_path):
    dealers = set(actors("Dealer"))
    # At step 12, rank 0 is waiting for the other to begin the second epoch.
    with group_on(tmp_path, {4, 12}, workers=2, use_gpu=False) as group:
        assert len(group.train(until_step=11).recoveries) == 1
        assert group.call("seen") == [(0, [1] * ROWS)] * 2
        assert len(group.train(until_step=14).recoveries) == 1
        group.resize(1)
        group.train(until_step=15)
        crash(group._supervisor._launch.desks[0].dealer)
        assert len(group.train(until_step=29).recoveries) == 1  # 71 rows were left after step 14
        assert group.call("seen") == [(1, [2] * ROWS)]
        assert group.call("total_of", ray.data.range(5)) == [10]
    until(lambda: set(actors("Dealer")) <= dealers)


@pytest.mark.slow
def test_a_group_refuses_at_its_first_step_to_train_on_a_shard_that_is_not_in_the_state(cluster, tmp_path):
    class Forgetful(Task):
        def setup(self, ctx):
            return {"times": super().setup(ctx)["times"]}

        def step(self, ctx):
            assert ctx.step == 1
            super().step(ctx)

    task = functools.partial(Forgetful, tmp_path, set())
    data = {"datasets": {"train": shuffled}, "dataset_config": by_id()}
    with (
        TrainerGroup(task, tmp_path / "run", workers=1, use_gpu=False, **data) as group,
        pytest.raises(CheckpointError, match="not in the state"),
    ):
        group.train(until_step=3)


@pytest.mark.gpu
def test_a_group_gets_its_batches_on_the_gpu(cluster, tmp_path):
    with group_on(tmp_path, set(), workers=1, resources_per_worker={"GPU": 0.25}) as group:
        group.train(until_step=3)
        group.train(until_step=6)
        group.restore(step=3)
        group.train(until_step=21)
        assert group.call("seen") == [(0, [1] * ROWS)]


def test_a_group_refuses_a_dataset_with_no_ids_before_it_starts_a_worker(cluster, tmp_path):
    with pytest.raises(CheckpointError, match=r"dataset_config=ray\.train\.DataConfig"):
        TrainerGroup(Task, tmp_path, workers=1, datasets={"train": ray.data.range(4)})
