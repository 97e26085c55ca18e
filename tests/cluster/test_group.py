"""TrainerGroup: Ray actors form the process group and hold the model."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import ray

from ckpt_service import CheckpointError, Schedule, TrainerGroup, list_checkpoints, load
from ckpt_service.actors.group.placement import WORKER_ENV, WorkerLocation, assignments
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.protocol import names
from tests.support import zoo
from tests.support.cluster.nodes import Nodes
from tests.support.cluster.tasks import Task
from tests.support.processes import in_a_process_of_its_own, started
from tests.support.waiting import until
from tests.support.zoo import assert_same


def test_a_group_trains_saves_rolls_back_and_resumes_on_more_workers(nothing_left, s3_url, device, placed):
    backend = "nccl" if device == "cuda" else "gloo"
    with TrainerGroup(Task, s3_url, workers=2, schedule=Schedule(every_steps=2), incremental=True, **placed) as group:
        result = group.train(until_step=4)
        assert result.checkpoint.base == list_checkpoints(s3_url)[0].path
        assert (result.step, result.checkpoint.step, type(result.metrics["loss"])) == (4, 4, float)
        assert group.train(until_step=4).checkpoint == result.checkpoint
        unbroken = group.train(until_step=5)
        assert group.restore(step=4).step == 4
        assert group.call("facts", 1, name=2) == [
            (r, [1, 2, 3, 4], backend, device, {device}, (1,), {"name": 2}) for r in (0, 1)
        ]
        assert group.train(until_step=5).metrics == unbroken.metrics
        assert group.call("start_method") == ["fork"] * 2  # no other way has a dataset's class from the script
        for mistake in (lambda: group.call("absent"), lambda: group.restore(step=77)):
            with pytest.raises(CheckpointError, match=r"no method 'absent'|no checkpoint of step 77"):
                mistake()
        assert group.save(kind="local").kind == "local"
        whole = group.call("whole")[0]
    with pytest.raises(CheckpointError, match="has ended"):
        group.save()
    with TrainerGroup(functools.partial(Task, "fsdp1"), s3_url, workers=(1, 3), **placed) as group:
        assert_same(group.call("whole")[2], whole)
        group.train(until_step=6)
    assert [info.step for info in list_checkpoints(s3_url)] == [2, 4, 5, 5, 5, 6]
    assert load(s3_url)["steps"] == [1, 2, 3, 4, 5, 6]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fsdp1-offload", "fsdp2-offload"])
def test_an_offloaded_model_computes_on_the_gpu_and_restores_to_the_cpu(nothing_left, tmp_path, layout):
    with TrainerGroup(functools.partial(Task, layout), tmp_path, workers=2, resources_per_worker={"GPU": 0.5}) as group:
        group.train(until_step=2)
        saved, unbroken = group.call("whole")[0], group.train(until_step=4)
        group.restore(step=2)
        assert [facts[2:5] for facts in group.call("facts")] == [("nccl", "cuda", {"cpu"})] * 2
        assert_same(group.call("whole")[0], saved)
        assert group.train(until_step=4).metrics == unbroken.metrics
    assert_same(zoo.from_load(load(tmp_path, step=2)), saved)


@pytest.mark.slow
@pytest.mark.sweep("cpu-raise")
@pytest.mark.parametrize(
    ("fail", "message"),
    [
        ("raise", r"(?s)rank 1 failed: ValueError: a bad batch.*tasks.py"),
        ("kill", "failed 2 times without getting further: the worker of rank 1 died"),
    ],
    ids=["raise", "kill"],
)
def test_a_fault_of_the_task_is_not_retried_for_ever(nothing_left, tmp_path, placed, fail, message):
    with TrainerGroup(functools.partial(Task, fail=fail), tmp_path, workers=2, max_retries=1, **placed) as group:
        group.train(until_step=2)
        with pytest.raises(CheckpointError, match=message):
            group.train(until_step=10)
        with pytest.raises(CheckpointError, match=r"has ended: .*rank 1"):
            group.call("pid")
    assert load(tmp_path)["steps"] == [1, 2]


@pytest.mark.slow
@pytest.mark.sweep("cpu-kill")
@pytest.mark.parametrize("fail", ["raise", "kill"])
def test_a_group_that_gives_up_makes_its_last_snapshot_durable(nothing_left, tmp_path, placed, fail):
    options = {"workers": 2, "max_retries": 0, "schedule": Schedule(memory_every_steps=1), **placed}
    group = TrainerGroup(functools.partial(Task, fail=fail), tmp_path, **options)
    with group, pytest.raises(CheckpointError, match="rank 1"):
        group.train(until_step=10)
    assert load(tmp_path)["steps"] in ([1], [1, 2])


class SlowToRegroup(Task):
    def __init__(self, folder):
        super().__init__(fail="kill")
        self.folder = folder

    def setup(self, ctx):
        if ctx.world_size == 1:
            Path(self.folder, "regrouping").touch()
            time.sleep(1000)
        return super().setup(ctx)


def signalled(url, folder, is_idle):
    options = {"workers": (1, 2), "schedule": Schedule(memory_every_steps=1), "signal_timeout_s": 5, "use_gpu": False}
    with TrainerGroup(functools.partial(SlowToRegroup, folder), url, **options) as group:
        group.train(2 if is_idle else 10)
        Path(folder, "idle").touch()
        time.sleep(1000)


@pytest.mark.slow
@pytest.mark.sweep("regrouping")
@pytest.mark.parametrize("when", ["idle", "regrouping"])
def test_a_signal_ends_a_driver_that_is_not_training_with_its_state_in_storage(cluster, tmp_path, when):
    url = str(tmp_path / "run")
    code = f"import {__name__} as m; m.signalled({url!r}, {str(tmp_path)!r}, {when == 'idle'})"
    with started(sys.executable, "-c", code, env={"RAY_ADDRESS": ray.get_runtime_context().gcs_address}) as driver:
        until((tmp_path / when).exists, 200)  # a line that a worker prints does not always reach its driver
        driver.terminate()
        assert driver.wait(60) == -signal.SIGTERM
    assert load(url)["steps"] in ([1], [1, 2])
    for name in RayTransport().names(names.keeper_prefix(url, with_memory=True)):
        RayTransport().find(name).stop()  # it would linger for a successor


def test_bad_input_is_refused_before_any_worker_starts(nothing_left, tmp_path, s3_url):
    cases = {
        "can hold at most 8 workers of 1 CPU, not 500": {"workers": 500, "use_gpu": False},
        "at most 0 workers of 1 CPU, 1 TPU": {"resources_per_worker": {"TPU": 1, "GPU": 0}},
        "the maximum of workers": {"workers": (3, 2)},
        "the bucket does not exist": {"url": "s3://no-such-bucket/run"},
        "has no setup": {"task": dict},
        "not an instance of Task": {"task": Task()},
    }
    for message, arguments in cases.items():
        with pytest.raises(CheckpointError, match=message):
            TrainerGroup(**{"task": Task, "url": tmp_path, "workers": 1} | arguments)


@pytest.mark.soak
@in_a_process_of_its_own
def test_each_worker_gets_its_own_gpu_and_sees_all_of_its_nodes():
    """On two Ray nodes that declare GPUs. One of them is limited to two of its host's, in another order."""

    @ray.remote(num_gpus=1, runtime_env={"env_vars": WORKER_ENV})
    class Worker:
        def view(self):
            assigned = ray.get_runtime_context().get_accelerator_ids()["GPU"][0]
            return WorkerLocation.here(1), (assigned, os.environ.get("CUDA_VISIBLE_DEVICES"))

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with Nodes(0, num_gpus=2) as nodes:
        os.environ["CUDA_VISIBLE_DEVICES"] = "7,5"
        nodes.add(num_gpus=2)
        workers = [Worker.remote() for _ in range(4)]
        places, views = zip(*ray.get([worker.view.remote() for worker in workers]), strict=True)
    seated = sorted(zip(assignments(places), places, views, strict=True), key=lambda item: item[0].rank)
    assert [(s.rank, s.local_rank, s.gpu, p.shares_gpu) for s, p, _ in seated] == [
        (rank, rank % 2, rank % 2, False) for rank in range(4)
    ]
    assert seated[0][1].node == seated[1][1].node != seated[2][1].node == seated[3][1].node
    views = tuple(view for _, _, view in seated)
    assert {views[:2], views[2:]} == {(("0", None), ("1", None)), (("7", "7,5"), ("5", "7,5"))}


@pytest.mark.slow
def test_a_group_does_not_end_well_on_a_checkpoint_that_has_diverged(nothing_left, tmp_path):
    with TrainerGroup(Task, tmp_path, workers=2, use_gpu=False) as group:
        group.train(until_step=2)
        group.call("poison")
        with pytest.raises(CheckpointError, match=r"step 3 has diverged.* that of step 2"):
            group.train(until_step=3)
    assert load(tmp_path, step=2)["steps"] == [1, 2]
