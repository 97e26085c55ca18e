"""Scripts with no Ray of their own, and what is left of a job when it dies."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from ckpt_service import Checkpointer, CheckpointError, list_checkpoints, load
from ckpt_service.actors.runtime import discovery
from ckpt_service.rank.saving.states import SaveState
from tests.support.counting import Counting, steps_in
from tests.support.processes import COMMAND, ROOT, TORCHRUN, run, started
from tests.support.stores.gated import Gate
from tests.support.waiting import until

LOOP = ROOT / "tests/support/cluster/loop.py"


@pytest.mark.slow
def test_commands_drive_a_torchrun_job_on_its_own_ray_and_a_crash_keeps_the_rollback(s3_url):
    shared_memory = set(os.listdir("/dev/shm"))

    def ask(*arguments, **options):
        return run(*COMMAND, arguments[0], s3_url, *arguments[1:], **options)

    with started(*TORCHRUN, "--nproc-per-node=2", LOOP, s3_url, 10**9) as job:
        assert job.stdout.readline().startswith("from step 0")
        first, second = json.loads(ask("save", "--json").stdout), ask("save", "--kind=local").stdout
        assert second.endswith(f"{list_checkpoints(s3_url)[1].path}  [red]\\x1b[2J=1\n")
        guess = {"RAY_AUTH_TOKEN": "that of another cluster"}
        assert "running" in ask("status", env=guess).stdout
        guess["RAY_ADDRESS"] = discovery.clusters(s3_url)[0].address
        assert "cannot join Ray" in run(*COMMAND, "status", f"{s3_url}-other", env=guess, status=1).stderr
        assert ask("restore", "--step", first["step"]).stdout.startswith(f"restored step {first['step']} from")
        for process in job.descendants():
            process.kill()
    assert "no live job has the run" in ask("save", status=1).stderr

    with started(sys.executable, LOOP, s3_url, 10**9) as job:
        assert job.stdout.readline() == f"from step {first['step']}\n"
        with started(*COMMAND, "status", s3_url, "--watch") as watch:
            shown = "".join(watch.stdout.readline() for _ in range(5))
            last = json.loads(ask("stop", "--json").stdout)
            assert (job.wait(), watch.wait()) == (0, 0), watch.stderr.read()
    assert re.search(r"on 1 worker\b", shown) and f"step {first['step']}, " in shown and "\x1b" not in shown
    assert steps_in(load(s3_url)) == {last["step"]}
    assert [info.world_size for info in list_checkpoints(s3_url)] == [2, 2, 1]
    assert set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.slow
def test_a_script_joins_the_cluster_of_ray_address(cluster, tmp_path):
    jobs = len(ray._private.state.jobs())
    run(sys.executable, LOOP, tmp_path, 5, 5, env={"RAY_ADDRESS": ray.get_runtime_context().gcs_address})
    assert len(ray._private.state.jobs()) == jobs + 1
    assert steps_in(load(tmp_path)) == {5}


@pytest.mark.slow
def test_each_process_group_checkpoints_by_itself(cpu_ranks, tmp_path):
    def scenario(rank):
        pair, lone = dist.new_group([1, 2]), dist.new_group([0])
        own, other = (pair, lone) if rank.number else (lone, pair)
        with pytest.raises(CheckpointError, match="a process group that this rank is in"):
            Checkpointer(tmp_path, {"a": 1}, process_group=other)
        job = Counting(dist.DeviceMesh.from_group(own, "cpu"))
        with Checkpointer(tmp_path / str(own.size()), job.state, process_group=own) as ckpt:
            for _ in range(own.size()):
                job.step()
            ckpt.save(1).wait()
            job.step()
            ckpt.restore()
        ckpt = Checkpointer(tmp_path / f"part-{own.size()}", Counting(rank.mesh(3)).state, process_group=own)
        with ckpt, pytest.raises(CheckpointError, match="weight"):
            ckpt.save(1).wait()
        return job.steps()

    assert cpu_ranks(3, scenario) == [{1}, {2}, {2}]
    assert [steps_in(load(tmp_path / size)) for size in "12"] == [{1}, {2}]
    assert list_checkpoints(tmp_path / "2")[0].world_size == 2


def test_ranks_with_no_process_group_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="init_process_group"):
        Checkpointer(tmp_path, {"epoch": 1})


def service_names():
    return {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}


@pytest.mark.slow
def test_a_staged_save_commits_after_its_trainer_is_killed_and_the_service_then_exits(cluster, tmp_path):
    @ray.remote(num_cpus=0)
    class Trainer:
        def save(self, gate):
            self.ckpt = Checkpointer(gate.url, {"weights": torch.arange(4)}, storage_options=gate.options)
            self.ckpt.save(3)._job.wait_past(SaveState.COPYING)
            keeper = self.ckpt._rank.session.keeper
            return os.getpid(), keeper.process.pid

    gate, before, trainer = Gate(tmp_path), service_names(), Trainer.remote()
    gate.hold()
    pid, keeper = ray.get(trainer.save.remote(gate))
    assert not any("torch" in mapped.path for mapped in psutil.Process(keeper).memory_maps())
    os.kill(pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))
    gate.open()
    until(lambda: service_names() <= before and not psutil.pid_exists(keeper))
    assert load(gate.url)["weights"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_private_node_outlasts_a_killed_trainer_until_its_staged_save_commits(tmp_path):
    code = f"""
import os, pathlib, sys, torch, ckpt_service
from ckpt_service.rank.saving.states import SaveState
from tests.support.stores.gated import Gate
gate = Gate(pathlib.Path({str(tmp_path)!r}))
ckpt = ckpt_service.Checkpointer(gate.url, {{"weights": torch.arange(4)}}, storage_options=gate.options)
gate.hold()
ckpt.save(3)._job.wait_past(SaveState.COPYING)
assert "ray" not in sys.modules
os.killpg(0, 9)
"""
    with started(sys.executable, "-c", code, start_new_session=True) as job:
        assert job.wait() == -signal.SIGKILL
        time.sleep(1)
        Gate(tmp_path).open()
    assert load(tmp_path / "run")["weights"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.soak
def test_services_end_cleanly_while_they_are_being_called(nothing_left, tmp_path):
    """Ray aborts an actor that gets a call while it is being killed, and prints pages of C++."""
    for number in range(4):
        with Checkpointer(tmp_path / str(number), {"a": 1}) as ckpt:
            session, is_closed = ckpt._rank.session, threading.Event()
            services = [session.coordinator.endpoint, session.keeper.peer.endpoint]

            def keep_calling(services=services, is_closed=is_closed):
                while not is_closed.wait(0.001):
                    for service in services:
                        service.send("ping", ())

            (caller := threading.Thread(target=keep_calling)).start()
        is_closed.set()
        caller.join()
        for service in services:
            pid = ray._private.state.actors(service.handle._actor_id.hex())["Pid"]
            until(lambda pid=pid: not psutil.pid_exists(pid))
            logs = list(Path(ray._private.worker._global_node.get_logs_dir_path()).glob(f"*[-_]{pid}.*"))
            assert logs and not any("bad_optional_access" in log.read_text() for log in logs)


def test_listing_imports_neither_torch_nor_ray_and_loading_no_ray(tmp_path):
    code = f"""
import sys, ckpt_service.cli.main, ckpt_service
ckpt_service.list_checkpoints({str(tmp_path)!r})
assert not {{"torch", "ray"}} & set(sys.modules)
ckpt_service.load
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
