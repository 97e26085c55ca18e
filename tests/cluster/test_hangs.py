"""Under each launcher a job gets over a hang or a failed rank with no person, and its report names the first cause."""

import functools
import socket
from pathlib import Path

import pytest
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ckpt_service import Schedule, TrainerGroup, load, ray_train
from tests.support.cluster import faulty
from tests.support.cluster.elastic import Tally, check_samples
from tests.support.cluster.elastic_torchrun import NEW_STORES
from tests.support.offline import report_of
from tests.support.processes import TORCHRUN, run, starts_a_cluster

HOST = socket.gethostname()
EVERY_STEP = Schedule(memory_every_steps=1)


def blamed(url):
    return [(one["fate"], one["rank"], one["host"], one["signal"]) for one in report_of(url)["failures"]]


def under_torchrun(folder, device, rank, fault):
    """Returns the job's log, and the step and tier of each start."""
    env = NEW_STORES if device == "cuda" else NEW_STORES | {"CUDA_VISIBLE_DEVICES": ""}
    log = run(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", faulty.__file__, folder, rank, fault, env=env).stderr
    assert load(folder / "run")["weight"] == 2 * faulty.STEPS
    return log, [tuple(line.split()) for line in (folder / "starts").read_text().splitlines()]


@pytest.mark.soak
@starts_a_cluster
def test_torchrun_restarts_a_job_whose_first_rank_holds_the_gil_from_its_last_snapshot(tmp_path, device):
    log, starts = under_torchrun(tmp_path, device, 0, "hold_the_gil")
    assert starts[1:] in ([("8", "memory")], [("9", "memory")])
    assert blamed(tmp_path / "run") == [("hung", 0, HOST, None)]
    found = report_of(tmp_path / "run")
    (hang,) = found["hangs"]
    assert "holding the GIL" in hang["cause"] and hang["cause"].endswith(" in hold_the_gil") and hang["cause"] in log
    assert "is awaited by rank 1" in hang["collective"] and 40 <= found["parts"]["hung"] < 70


@pytest.mark.soak
@starts_a_cluster
def test_a_first_long_evaluation_on_one_rank_raises_no_alarm(tmp_path, device):
    log, starts = under_torchrun(tmp_path, device, 1, "evaluate")
    found = report_of(tmp_path / "run")
    assert (len(starts), found["hangs"], found["failures"], "hung" in log) == (1, [], [], False)
    assert found["jobs"][0]["longest_step_s"] > 45


@pytest.mark.soak
@starts_a_cluster
@pytest.mark.parametrize(
    ("fault", "fate", "signal"),
    [("get_killed", "died", "SIGKILL"), ("fail", "raised", None), ("get_stopped", "hung", None)],
)
def test_under_torchrun_the_rank_that_failed_first_is_blamed(tmp_path, device, fault, fate, signal):
    under_torchrun(tmp_path, device, 1, fault)
    assert blamed(tmp_path / "run") == [(fate, 1, HOST, signal)]


def ray_train_loop(config):
    weight = torch.zeros(1)
    with ray_train.checkpointer({"weight": weight}, schedule=EVERY_STEP, on_hang="exit") as ckpt:
        faulty.train(ckpt, weight, Path(config["folder"]), 1, config["fault"])


@pytest.mark.soak
@pytest.mark.parametrize(
    ("fault", "fate", "signal"), [("get_killed", "died", "SIGKILL"), ("hold_the_gil", "hung", None)]
)
def test_ray_train_restarts_the_job_and_the_rank_that_failed_first_is_blamed(cluster, tmp_path, fault, fate, signal):
    TorchTrainer(
        ray_train_loop,
        train_loop_config={"folder": str(tmp_path), "fault": fault},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig("job", str(tmp_path), failure_config=FailureConfig(max_failures=1)),
    ).fit()
    assert (tmp_path / "starts").read_text().split()[-1] == "memory"
    assert load(tmp_path / "job/ckpt-service")["weight"] == 2 * faulty.STEPS
    assert blamed(tmp_path / "job/ckpt-service") == [(fate, 1, HOST, signal)]


class Faulty(Tally):
    def __init__(self, folder, fault):
        super().__init__(folder)
        self.fault = fault

    def step(self, ctx):
        if ctx.step == 12 and ctx.rank == 1 and not (self.folder / "met").exists():
            (self.folder / "met").touch()
            getattr(faulty, self.fault)()
        return super().step(ctx)


@pytest.mark.parametrize(
    ("fault", "fate", "signal"),
    [
        pytest.param("hold_the_gil", "hung", None, marks=pytest.mark.soak),
        pytest.param("idle", "hung", None, marks=pytest.mark.soak),
        pytest.param("get_killed", "died", "SIGKILL", marks=pytest.mark.slow),
    ],
)
def test_a_group_replaces_that_worker_alone_and_blames_it(nothing_left, tmp_path, placed, fault, fate, signal):
    task = functools.partial(Faulty, tmp_path, fault)
    with TrainerGroup(task, tmp_path / "run", workers=2, schedule=EVERY_STEP, **placed) as group:
        before = group.call("pid")
        (recovery,) = group.train(15).recoveries
        assert set(group.call("pid")) & set(before) == {before[0]}
    assert (recovery.tier, recovery.steps_lost <= 2, "rank 1" in recovery.cause) == ("memory", True, True)
    assert recovery.cause.endswith(f" in {fault}") == (fate == "hung")  # and not that it was silent
    assert blamed(tmp_path / "run") == [(fate, 1, HOST, signal)]
    assert (30 < report_of(tmp_path / "run")["parts"]["hung"] < 90) == (fate == "hung")
    check_samples(load(tmp_path / "run"), 15)
