"""A job with no cluster of its own is restarted by its launcher, and resumes from the snapshots of the ranks before."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress

import psutil
import pytest
import torch.distributed as dist

from ckpt_service import Checkpointer, connect, list_checkpoints
from tests.support.cluster import restarting
from tests.support.cluster.elastic_torchrun import NEW_STORES, ElasticJob, unbroken_losses
from tests.support.cluster.hosts import on_test_hosts
from tests.support.forks import statuses_of
from tests.support.processes import COMMAND, TORCHRUN, started, starts_a_cluster
from tests.support.waiting import until


def snapshot_step(hosts, host, url):
    return json.loads(hosts.run(host, *COMMAND, "status", url, "--json"))["snapshot_step"]


def nothing_is_left(hosts, names):
    until(lambda: not any(hosts.processes(host) for host in names), 90)
    return [file for host in names for file in hosts.files(host, "tmp/ray*")] == []


@pytest.mark.soak
@on_test_hosts
def test_a_killed_rank_and_a_lost_first_host_cost_no_snapshot_and_a_stop_leaves_nothing(hosts):
    job = ElasticJob(hosts, 2)

    def lose_the_first_host():
        hosts.kill("a")
        job.add("c")

    job.add("a")
    job.add("b")
    for fault in (lambda: job.rank_on("b").kill(), lose_the_first_host):
        before = job.train(5)
        reached = until(lambda: snapshot_step(hosts, "b", job.url))
        fault()
        last, first = job.resumed(before)
        print(f"{last.step + 1 - first.step} steps were lost")
        assert reached < first.step <= last.step + 1
    job.train(5)
    assert list_checkpoints(job.url) == []
    hosts.run("c", *COMMAND, "stop", job.url)
    assert [job.launchers[host].wait(60) for host in "bc"] == [0, 0]
    assert nothing_is_left(hosts, "bc")
    losses = unbroken_losses(hosts.folder, job.steps()[-1].step, ranks=2)
    assert [step.loss for step in job.steps()] == [losses[step.step] for step in job.steps()]


@pytest.mark.soak
@on_test_hosts
def test_a_job_that_shrinks_resumes_from_memory_and_one_that_never_comes_back_ends_by_itself(hosts):
    def start(names, linger_s):
        launch = sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(names)}", f"--master-addr={names[0]}"
        script = restarting.__file__, hosts.folder, hosts.url, f"--linger-s={linger_s}"
        return [hosts.start(host, *launch, f"--node-rank={number}", *script) for number, host in enumerate(names)]

    def steps(world_size):
        return [step for step in restarting.finished_steps(hosts.folder) if step.world_size == world_size]

    launchers = start("abc", linger_s=600)
    until(lambda: steps(3), 180)
    reached = until(lambda: snapshot_step(hosts, "b", hosts.url))
    hosts.kill("a")  # it has Ray's head, and a copy of the snapshot's metadata
    assert all(launcher.wait(120) for launcher in launchers)
    until(lambda: all(len(hosts.processes(host)) == 1 for host in "bc"), 90)  # their custodians

    start("bc", linger_s=1)
    first = until(lambda: steps(2), 180)[0]
    assert first.step > reached and list_checkpoints(hosts.url) == []
    until(lambda: snapshot_step(hosts, "b", hosts.url) > first.step + 1)
    for host in "bc":
        hosts.kill(host, restarting.__file__)
    assert nothing_is_left(hosts, "bc")
    losses = unbroken_losses(hosts.folder, steps(2)[-1].step, ranks=1)
    assert [step.loss for step in steps(2)] == pytest.approx([losses[step.step] for step in steps(2)], rel=1e-5)


@pytest.mark.slow
@starts_a_cluster
def test_on_one_host_a_killed_rank_costs_no_snapshot_and_ctrl_c_leaves_nothing(tmp_path, device):
    def steps():
        return restarting.finished_steps(tmp_path)

    def ranks():
        return [one for one in job.descendants() if "-u" in command_of(one) and restarting.__file__ in command_of(one)]

    url = tmp_path / "run"
    launch = *TORCHRUN, "--nproc-per-node=2", "--max-restarts=5", restarting.__file__, tmp_path, url
    env = NEW_STORES if device == "cuda" else NEW_STORES | {"CUDA_VISIBLE_DEVICES": ""}
    with started(*launch, env=env) as job:
        until(lambda: len(steps()) > 5, 180)
        reached = until(lambda: connect(url).status().snapshot_step)
        ranks()[-1].kill()
        first = until(lambda: [step for step in steps() if step.start > steps()[0].start], 180)[0]
        assert first.step > reached and list_checkpoints(url) == []
        until(lambda: steps()[-1].step > first.step + 3)
        job.send_signal(signal.SIGINT)
        job.communicate()
    losses = {}
    assert all(losses.setdefault(step.step, step.loss) == step.loss for step in steps())


def hanging_after_a_death(folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    with Checkpointer(folder / "run", {"a": 1}, signal_timeout_s=1000):
        dist.barrier()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL if rank else signal.SIGTERM]).start()
        dist.HashStore().get("nothing")  # waits in C++, as a collective of NCCL does


@pytest.mark.slow
@pytest.mark.soak
@starts_a_cluster
def test_a_rank_that_hangs_since_another_has_died_does_not_hold_up_its_launchers_signal(tmp_path):
    envs = [{"RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""} for rank in range(2)]
    assert statuses_of(hanging_after_a_death, tmp_path, envs=envs) == [-signal.SIGTERM, -signal.SIGKILL]


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []
