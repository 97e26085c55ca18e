"""A real TorchTrainer with FSDP2, which loses a worker."""

import os
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow.fs
import pytest
import torch
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig, ValidationConfig, ValidationTaskConfig
from ray.train.torch import TorchTrainer

from ckpt_service import CheckpointError, Schedule, list_checkpoints, load, ray_train
from ckpt_service.actors.ray_train.validation import chosen_validation
from ckpt_service.actors.runtime import train_controller
from tests.support import zoo
from tests.support.cluster import ray_train_loop
from tests.support.cluster.nodes import SLOT, Nodes, actors
from tests.support.cluster.ray_train_loop import STEPS, diverging_loop, loop
from tests.support.counting import steps_in
from tests.support.processes import ROOT, in_a_process_of_its_own
from tests.support.stores import s3
from tests.support.waiting import until


def fit(folder, schedule, fault, scaling, **options):
    config = RunConfig(name="tried", failure_config=FailureConfig(max_failures=3), **options)
    loop_config = {"folder": folder, "schedule": schedule, "signal": fault}
    return TorchTrainer(loop, train_loop_config=loop_config, scaling_config=scaling, run_config=config).fit()


def check_same_as_unbroken(result):
    """Every rank has the same batch, so one plain process is a reference for one rank and for two."""
    job = zoo.build(SimpleNamespace(device=torch.device("cpu")), "plain")
    losses = job.train(*range(1, STEPS + 1))
    assert result.metrics == {"step": STEPS, "loss": losses[-1]}
    zoo.assert_same(zoo.from_load(load(result.checkpoint)), job.whole())


@pytest.mark.slow
def test_a_killed_worker_on_s3_resumes_from_memory_and_num_to_keep_frees_our_data(cluster, s3_server, tmp_path):
    files = pyarrow.fs.S3FileSystem(
        access_key=s3.KEY, secret_key=s3.SECRET, endpoint_override=s3_server.endpoint, region="us-east-1"
    )
    where = {"storage_path": f"{s3.BUCKET}/{tmp_path.name}", "storage_filesystem": files}
    schedule, keep = Schedule(every_steps=3, memory_every_steps=1), CheckpointConfig(num_to_keep=2)
    result = fit(tmp_path, schedule, signal.SIGKILL, ScalingConfig(num_workers=2), checkpoint_config=keep, **where)
    assert (tmp_path / "resumed").read_text() == "6 memory 2"
    check_same_as_unbroken(result)
    kept = list_checkpoints(f"s3://{result.path}/ckpt-service", storage_options=s3_server.options)
    assert [info.step for info in kept] == [metrics["step"] for _, metrics in result.best_checkpoints] == [6, STEPS]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(600)
@in_a_process_of_its_own
def test_an_elastic_trainer_on_a_folder_loses_a_node_and_resumes_on_fewer_workers(tmp_path):
    folder = Path(tmp_path)
    scaling = ScalingConfig(num_workers=(1, 2), resources_per_worker=SLOT, elastic_resize_monitor_interval_s=3600)

    def lose_the_victims_node():
        pid = int(until(lambda: (folder / "victim").exists() and (folder / "victim").read_text(), 200))
        nodes.lose(*(node for process, node in actors().items() if process.pid == pid))

    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "3"
    with Nodes(2) as nodes, ThreadPoolExecutor(1) as thread:
        thread.submit(lose_the_victims_node)
        result = fit(folder, Schedule(every_steps=3), signal.SIGSTOP, scaling, storage_path=tmp_path)
    assert (folder / "resumed").read_text() == "6 storage 1"
    check_same_as_unbroken(result)
    assert [info.world_size for info in list_checkpoints(f"{result.path}/ckpt-service")] == [2, 2, 2, 1]


@pytest.mark.slow
@pytest.mark.soak
def test_ray_train_never_gets_a_checkpoint_that_has_diverged(cluster, tmp_path):
    config = RunConfig(name="tried", storage_path=str(tmp_path), checkpoint_config=CheckpointConfig(num_to_keep=1))
    result = TorchTrainer(diverging_loop, train_loop_config={}, run_config=config).fit()
    assert steps_in(load(result.checkpoint)) == {result.metrics["step"]} == {2}
    assert [(one.step, one.is_good) for one in list_checkpoints(f"{result.path}/ckpt-service")] == [
        (2, True),
        (3, False),
    ]


def fit_and_validate(folder, function, validate, **options):
    keep = CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="error", checkpoint_score_order="min")
    config = RunConfig("tried", str(folder), failure_config=FailureConfig(max_failures=1), checkpoint_config=keep)
    validation = ValidationConfig(validate, ValidationTaskConfig(fn_kwargs={"folder": str(folder)}))
    result = TorchTrainer(function, run_config=config, validation_config=validation, **options).fit()
    return result, [info.step for info in list_checkpoints(f"{result.path}/ckpt-service")]


@pytest.mark.slow
@pytest.mark.soak
def test_checkpoints_outlast_a_worker_and_the_job_until_they_are_validated(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.1")
    functions = ray_train_loop.validated_loop, ray_train_loop.validate_after_the_job
    result, kept = fit_and_validate(tmp_path, *functions, train_loop_config={"folder": tmp_path})
    assert sorted(path.name[-1] for path in tmp_path.glob("validated *")) == ["1", "2", "3", "5"]
    assert steps_in(load(result.get_best_checkpoint("error", "min"))) == {2}
    assert result.metrics == {"step": 5, "error": 3}
    assert kept == [2, 5]


@pytest.mark.slow
@pytest.mark.soak
def test_a_trainer_validates_what_two_workers_have_saved_once_they_have_freed_their_cpus(cluster, tmp_path):
    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 4})
    functions = ray_train_loop.saving_loop, ray_train_loop.validate_in_a_trainer
    result, kept = fit_and_validate(tmp_path, *functions, scaling_config=scaling)
    assert [metrics for _, metrics in result.best_checkpoints] == [{"step": 1, "error": 1}]
    assert result.metrics == {"step": 2, "error": 2}
    assert kept == [1, 2]


@pytest.mark.parametrize(("validation", "message"), [(True, "give the trainer a validation_config"), (5, "not 5")])
def test_a_validation_that_cannot_run_is_refused(monkeypatch, validation, message):
    monkeypatch.setattr(train_controller, "has_validation_function", lambda: False)
    with pytest.raises(CheckpointError, match=message):
        chosen_validation(validation)


def test_outside_ray_train_it_says_what_to_use():
    with pytest.raises(CheckpointError, match="so use Checkpointer"):
        ray_train.checkpointer({"epoch": 1})


@pytest.mark.slow
@pytest.mark.soak
def test_the_example_runs(cluster, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/ray_train_fsdp.py"))
    result = example["fit"](str(tmp_path), workers=1, steps=20)
    assert result.metrics["step"] == 20
    assert {state["step"].item() for state in load(result.checkpoint)["optimizer"]["state"].values()} == {20}
