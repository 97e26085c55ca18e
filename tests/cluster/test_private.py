"""Who can reach a job's private cluster, what it needs of its host, and which other cluster a job takes instead."""

import os
import sys
import tomllib
import uuid

import pytest
import ray
from packaging.requirements import Requirement

from ckpt_service.actors.runtime import discovery
from ckpt_service.protocol.network import LOOPBACK
from tests.support.cluster.hosts import assert_closed_to_strangers, on_test_hosts
from tests.support.processes import COMMAND, ROOT, run, starts_a_cluster
from tests.support.waiting import until

LOOP = ROOT / "tests/support/cluster/loop.py"
# Nobody can write there, root included.
NO_HOME = "/proc/home"

GROUP = """
import sys
from ckpt_service import TrainerGroup
from tests.support.cluster.tasks import Task
with TrainerGroup(Task, sys.argv[1], workers=2, use_gpu=False) as group:
    group.train(1)
    print("from step", flush=True)
    group.train(10**9)
"""

TWO_RANKS = """
import os, pathlib, sys, psutil, torch.distributed as dist
from ckpt_service import Checkpointer
from ckpt_service.actors.runtime import discovery
folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, own := {cores[rank % len(cores)]})
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
with Checkpointer(folder / "run", {"a": 1}) as ckpt:
    ckpt.save(1).wait()
    (cluster,) = discovery.clusters(str(folder / "run"))
    posted = (folder / "store").read_text(errors="replace")
    assert cluster.address in posted and cluster.token not in posted
    keeper = psutil.Process(ckpt._rank.session.keeper.process.pid)
    assert all(os.sched_getaffinity(thread.id) == own for thread in keeper.threads())
    dist.barrier()
"""


@pytest.mark.soak
@on_test_hosts
def test_a_job_on_one_host_keeps_to_loopback_asks_for_a_token_and_needs_no_home(hosts):
    for program in ((LOOP, "URL", 10**9), ("-c", GROUP, "URL")):
        url = f"{hosts.url}/{uuid.uuid4().hex}"
        line = [url if word == "URL" else word for word in program]
        job = hosts.start("a", sys.executable, *line, HOME=NO_HOME, RAY_AUTH_MODE="disabled")
        until(lambda job=job: "from step" in job.output() or job.poll() is not None, 180)
        assert hosts.listening("a") == {LOOPBACK}
        assert_closed_to_strangers(hosts, "a")
        hosts.run("a", *COMMAND, "stop", url, HOME=NO_HOME, RAY_AUTH_MODE="disabled")
        assert job.wait(60) == 0
        until(lambda: not hosts.processes("a"))


@pytest.mark.slow
@starts_a_cluster
def test_the_token_is_never_in_the_groups_store_and_each_keeper_has_its_ranks_cores(tmp_path):
    both = 'RANK=0 "$@" & first=$!; RANK=1 "$@" && wait $first'
    run("sh", "-c", both, "sh", sys.executable, "-c", TWO_RANKS, tmp_path)


def test_a_cluster_of_ray_start_is_joined_only_if_this_user_has_a_node_of_it(cluster, tmp_path, monkeypatch):
    address = ray.get_runtime_context().gcs_address
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text(address)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert discovery.running_address() == address
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert discovery.running_address() is None


def test_no_release_of_ray_is_allowed_but_the_one_that_is_tested():
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = [one.specifier for one in needed if one.name == "ray"]
    major, minor = map(int, ray.__version__.split(".")[:2])
    assert [f"{major}.{other}.0" in allowed for other in (minor - 1, minor, minor + 1)] == [False, True, False]
