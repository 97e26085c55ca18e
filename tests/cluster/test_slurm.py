"""deploy/slurm.sbatch on a real Slurm, which kills all of a step's processes when its tasks end."""

import re
import time

import pytest

from ckpt_service import load
from tests.support.cluster.hosts import on_test_hosts
from tests.support.cluster.slurm import Slurm
from tests.support.counting import steps_in
from tests.support.processes import ROOT
from tests.support.stores.gated import Gate
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

BATCH = "--ntasks=2", "--cpus-per-task=1", ROOT / "deploy/slurm.sbatch"

KILLED = """
import os, pathlib, sys, psutil, torch, torch.distributed as dist
from ckpt_service import Checkpointer
from ckpt_service.rank.saving.states import SaveState
from tests.support.stores.gated import Gate
dist.init_process_group("gloo")
gate = Gate(pathlib.Path(sys.argv[1]))
ckpt = Checkpointer(gate.url, {"weights": torch.arange(4)}, storage_options=gate.options)
ckpt.save(3)._job.wait_past(SaveState.COPYING)
print("cores", psutil.Process().cpu_affinity(), psutil.Process(ckpt._rank.session.keeper.process.pid).cpu_affinity())
dist.barrier()
if dist.get_rank() == int(sys.argv[2]):
    print("staged", flush=True)
    os.kill(os.getpid(), 9)
torch.distributed.HashStore().get("for ever, as in a collective of NCCL")
"""


@on_test_hosts
def test_a_staged_save_commits_after_any_rank_is_killed_and_the_job_then_ends(hosts):
    slurm = Slurm(hosts)
    for victim in (0, 1):
        (folder := hosts.folder / str(victim)).mkdir()
        with (gate := Gate(folder)).holding():
            job = slurm.submit(*BATCH, "-u", "-c", KILLED, folder, victim)
            until(lambda job=job: "staged" in slurm.output(job), 180)
            time.sleep(5)  # in which Slurm would end the step
        until(lambda job=job: slurm.state(job) == "FAILED", 120)
        assert load(gate.url)["weights"].tolist() == [0, 1, 2, 3]
        cores = re.findall(r"cores (\[.*?\]) (\[.*?\])", slurm.output(job))
        assert len(set(cores)) == 2 and all(rank == keeper for rank, keeper in cores)


@on_test_hosts
def test_a_job_saves_before_its_time_limit_is_queued_again_and_saves_when_it_is_cancelled(hosts):
    def steps(saying):
        return [int(step) for step in re.findall(rf"{saying} step (\d+)", slurm.output(job))]

    slurm = Slurm(hosts)
    job = slurm.submit(*BATCH, "-u", ROOT / "tests/support/cluster/loop.py", hosts.url, 10**9)
    until(lambda: len(steps("from")) == 2, 180)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    until(lambda: len(steps("from")) == 4, 300)
    assert steps("from")[2:] == steps("stopped at") != [0, 0]
    slurm.run("scancel", job)
    until(lambda: slurm.state(job) == "CANCELLED", 120)
    assert steps_in(load(hosts.url)) == set(steps("stopped at")[2:])
    assert all("slurm" in process.name() for process in hosts.processes("a"))
