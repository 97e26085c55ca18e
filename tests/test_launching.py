"""Scripts with no Ray of their own, and what is left of a job when it dies."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import ray
import torch

from ckpt_service import Checkpointer, CheckpointError, list_checkpoints, load
from tests.support.gated import Gate
from tests.support.processes import ROOT, TORCHRUN, run
from tests.support.waiting import until

LOOP = ROOT / "tests/support/loop.py"


def test_a_script_under_torchrun_and_then_alone_embeds_ray_and_leaves_nothing(s3_url):
    shared_memory = set(os.listdir("/dev/shm"))
    run(*TORCHRUN, "--nproc-per-node=2", LOOP, s3_url, 10)
    run(sys.executable, LOOP, s3_url, 15)
    assert [(info.step, info.world_size) for info in list_checkpoints(s3_url)] == [(5, 2), (10, 2), (15, 1)]
    assert load(s3_url)["model"]["weight"].unique().tolist() == [-15]
    assert set(os.listdir("/dev/shm")) <= shared_memory


def test_a_script_joins_the_cluster_of_ray_address(cluster, tmp_path):
    jobs = len(ray._private.state.jobs())
    run(sys.executable, LOOP, tmp_path, 5, env={"RAY_ADDRESS": ray.get_runtime_context().gcs_address})
    assert len(ray._private.state.jobs()) == jobs + 1
    assert load(tmp_path)["model"]["weight"].unique().tolist() == [-5]


def test_ranks_on_several_hosts_with_no_cluster_are_told_how_to_start_one(cpu_ranks, tmp_path):
    def scenario(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: f"host-{rank.number}")
            patch.setattr("ray.is_initialized", lambda: False)
            patch.setenv("RAY_ADDRESS", "local")
            with pytest.raises(CheckpointError, match=r"several hosts \(host-0, host-1\).*`ray start --head`"):
                Checkpointer(tmp_path, {"epoch": 1})

    cpu_ranks(2, scenario)


def test_ranks_with_no_process_group_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="init_process_group"):
        Checkpointer(tmp_path, {"epoch": 1})


def service_names():
    return {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}


def test_a_staged_save_commits_after_its_trainer_is_killed_and_the_service_then_exits(cluster, tmp_path):
    @ray.remote(num_cpus=0)
    class Trainer:
        def save(self, gate):
            self.ckpt = Checkpointer(gate.url, {"weights": torch.arange(4)}, storage_options=gate.options)
            self.ckpt.save(3)._job.staged.wait()
            # The keeper has heard of all that came before this call.
            keeper = self.ckpt._session.keeper
            keeper.remote.call("inventory")
            return os.getpid(), keeper._process.pid

    gate, before, trainer = Gate(tmp_path), service_names(), Trainer.remote()
    gate.hold()
    pid, keeper = ray.get(trainer.save.remote(gate))
    assert not any("torch" in mapped.path for mapped in psutil.Process(keeper).memory_maps())
    os.kill(pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))
    gate.open()
    until(lambda: service_names() <= before and not psutil.pid_exists(keeper))
    assert load(gate.url)["weights"].tolist() == [0, 1, 2, 3]


def test_listing_imports_neither_torch_nor_ray_and_loading_no_ray(tmp_path):
    code = f"""
import sys, ckpt_service.cli.main, ckpt_service
ckpt_service.list_checkpoints({str(tmp_path)!r})
assert not {{"torch", "ray"}} & set(sys.modules)
ckpt_service.load
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
