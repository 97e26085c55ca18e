"""A loop of the user's on three hosts: with no cluster, through signals, and through the loss of Ray's head."""

import json
import os
import re
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ckpt_service import list_checkpoints, load
from tests.support.cluster.hosts import ADDRESSES, NAMES, RayOnHosts, assert_closed_to_strangers, on_test_hosts
from tests.support.counting import steps_in
from tests.support.processes import COMMAND, ROOT
from tests.support.waiting import until

LOOP = ROOT / "tests/support/cluster/loop.py"
RANKS = f"-u {LOOP}"

READER = """
import sys, psutil
from ckpt_service import Checkpointer, connect
with Checkpointer(sys.argv[1], {"count": 0}, read_only=True) as ckpt:
    print(ckpt.restore(only="count").step, connect(sys.argv[1]).status().state, psutil.Process().children())
"""


def torchrun(hosts, *arguments, names=NAMES, on_last_host=1, is_static=True):
    """Start the loop on some hosts. They share no home folder, and have a temporary one with a long name."""
    (long := hosts.folder / ("long" * 20)).mkdir(exist_ok=True)
    launch = sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(names)}"
    launch += (f"--master-addr={names[0]}",) if is_static else ("--rdzv-backend=c10d", "--rdzv-endpoint=b")
    jobs = {}
    for number, host in enumerate(names):
        options = f"--node-rank={number}", f"--nproc-per-node={on_last_host if host == 'c' else 1}"
        command = *launch, *options, LOOP, hosts.url, 10**9, *arguments
        jobs[host] = hosts.start(host, *command, HOME=f"/tmp/{host}", TMPDIR=str(long))
    until(lambda: all("from step" in job.output() or job.poll() is not None for job in jobs.values()), 180)
    return jobs


def ranks_on(hosts, host):
    """List them without their loaders' workers, which have the same command line."""
    found, ranks = hosts.processes(host, RANKS), []
    for process in found:
        with suppress(psutil.NoSuchProcess):
            ranks += [process] * (process.parent() not in found)
    return ranks


def check_stopped(hosts, jobs, first):
    """Check that the job has gone from step `first` to a last checkpoint, and left nothing. Returns its step."""
    began = time.monotonic()
    until(lambda: not any(ranks_on(hosts, host) for host in NAMES), 30)
    print(f"the ranks ended within {time.monotonic() - began:.1f} s")
    for job in jobs.values():
        job.wait(30)
    (step,) = {int(step) for job in jobs.values() for step in re.findall(r"stopped at step (\d+)", job.output())}
    assert all(f"from step {first}\n" in job.output() and "raised:" not in job.output() for job in jobs.values())
    assert steps_in(load(hosts.url)) == {step}
    until(lambda: not any(hosts.processes(host) for host in NAMES), 15)
    for host in NAMES:
        assert hosts.files(host, "tmp/ray*") == hosts.files(host, "dev/shm/[!.]*") == []
    return step


def more_saves(hosts):
    count = len(list_checkpoints(hosts.url))
    until(lambda: len(list_checkpoints(hosts.url)) > count + 1, 120)


@on_test_hosts
def test_torchrun_needs_no_cluster_is_found_from_each_host_and_gets_over_the_loss_of_its_head(hosts):
    jobs = torchrun(hosts, 50, 240, on_last_host=2)  # so that a save waits for Ray as long as this test does
    assert [len(hosts.processes(host, "raylet/raylet")) for host in NAMES] == [1, 1, 1]
    assert json.loads(hosts.run("a", *COMMAND, "status", hosts.url, "--json"))["world_size"] == 4
    saved = json.loads(hosts.run("b", *COMMAND, "save", hosts.url, "--json"))["step"]
    step, rest = hosts.run("c", sys.executable, "-c", READER, hosts.url).split(" ", 1)
    assert int(step) >= saved and rest == "running []\n"
    assert_closed_to_strangers(hosts, "b")

    ranks = [ranks_on(hosts, host) for host in NAMES]
    for host, victim in (("a", "gcs/gcs_server"), ("c", "raylet/raylet")):
        hosts.processes(host, victim)[0].kill()
        until(lambda host=host: "saves go on" in jobs[host].output(), 120)
        more_saves(hosts)
    assert [ranks_on(hosts, host) for host in NAMES] == ranks
    hosts.run("c", *COMMAND, "stop", hosts.url)
    check_stopped(hosts, jobs, 0)
    assert [job.returncode for job in jobs.values()] == [0, 0, 0]


@pytest.mark.soak
@on_test_hosts
def test_replicas_on_several_hosts_read_a_share_each_and_pass_it_on(hosts):
    launch = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=a", "--nproc-per-node=2"
    script = ROOT / "tests/support/cluster/replicas.py", hosts.url
    jobs = [hosts.start(host, *launch, f"--node-rank={number}", *script) for number, host in enumerate("ab")]
    assert [job.wait(240) for job in jobs] == [0, 0]
    assert [re.findall(r"read (\S+) of it", job.output()) for job in jobs] == [["0.25", "0.25"]] * 2


@pytest.mark.soak
@on_test_hosts
def test_a_signal_to_one_rank_to_a_launcher_or_to_every_process_saves_and_ends_the_job(hosts):
    ways = (
        (signal.SIGUSR1, lambda: ranks_on(hosts, "c")),
        (signal.SIGTERM, lambda: hosts.processes("b", "torch.distributed.run")),
        (signal.SIGTERM, lambda: [process for host in NAMES for process in hosts.processes(host)]),
    )
    step = 0
    for number, victims in ways:
        jobs = torchrun(hosts, is_static=step == 0)
        for process in victims():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        step = check_stopped(hosts, jobs, step)
        assert all(job.returncode for job in jobs.values())
    assert len(list_checkpoints(hosts.url)) == 3


@pytest.mark.soak
@on_test_hosts
def test_a_loop_outlives_the_head_of_its_cluster_is_told_why_it_cannot_save_and_saves_again(hosts):
    os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"] = "10"  # noqa: SIM112  (Ray ends a driver after that long)
    cluster = RayOnHosts(hosts)
    jobs = torchrun(hosts, 20, 40)
    more_saves(hosts)
    ranks = [ranks_on(hosts, host) for host in NAMES]
    for part in ("gcs/gcs_server", "raylet/raylet"):
        hosts.kill("outside", part)
    error = rf"raised: \d+ saves in a row have failed.* Ray's head at {ADDRESSES['outside']}:6379 is gone"
    until(lambda: all(re.search(error, job.output()) for job in jobs.values()), 120)
    until(lambda: not any(hosts.processes(host, "raylet/raylet") for host in NAMES), 120)
    cluster.start_head()
    for host in NAMES:
        cluster.add(host)
    more_saves(hosts)
    assert [ranks_on(hosts, host) for host in NAMES] == ranks
    last = json.loads(hosts.run("b", *COMMAND, "stop", hosts.url, "--json"))
    assert [job.wait(60) for job in jobs.values()] == [0, 0, 0]
    assert steps_in(load(hosts.url)) == {last["step"]}


@pytest.mark.soak
@on_test_hosts
def test_a_loop_that_has_lost_a_host_is_started_again_on_the_others_and_resumes_from_memory(hosts):
    def snapshot_step():
        return json.loads(hosts.run("outside", *COMMAND, "status", hosts.url, "--json"))["snapshot_step"]

    RayOnHosts(hosts)
    snapshots_alone = 10**9, 20, 1
    jobs = torchrun(hosts, *snapshots_alone)
    reached = until(snapshot_step)
    hosts.kill("a")  # it has rank 0, and with that a copy of the snapshot's metadata
    assert all(job.wait(120) for job in jobs.values())
    assert list_checkpoints(hosts.url) == []
    jobs = torchrun(hosts, *snapshots_alone, names=("b", "c"))
    (resumed,) = {int(re.search(r"from step (\d+)", job.output())[1]) for job in jobs.values()}
    assert resumed >= reached
    last = json.loads(hosts.run("b", *COMMAND, "stop", hosts.url, "--json"))
    assert [job.wait(60) for job in jobs.values()] == [0, 0]
    assert steps_in(load(hosts.url)) == {last["step"]}


@pytest.mark.soak
@on_test_hosts
def test_the_report_points_out_the_host_whose_ranks_are_killed_and_names_one_that_is_lost(hosts):
    def kill_a_rank():
        ranks_on(hosts, "b")[0].kill()

    def report_that_blames_c():
        report = json.loads(hosts.run("outside", *COMMAND, "report", hosts.url, "--json"))
        return report["failures"][-1]["host"] == "c" and report

    for mishap in (kill_a_rank, kill_a_rank, lambda: hosts.kill("c")):
        jobs = torchrun(hosts, 20, 40)
        more_saves(hosts)
        mishap()
        assert all(job.wait(120) for job in jobs.values())
    report = until(report_that_blames_c)  # its silence takes some seconds to count
    blamed = [(one["fate"], one["rank"], one["host"]) for one in report["failures"]]
    assert blamed == [("died", 1, "b"), ("died", 1, "b"), ("lost", 2, "c")]
    assert report["suspect_hosts"] == [{"host": "b", "failures": 2}]
