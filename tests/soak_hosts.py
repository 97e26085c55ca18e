"""Kill, cut off and signal the parts of a job on three test hosts at random, and compare it with an unbroken run.

    python -m tests.soak_hosts --faults 50 --seed 0

The job is `ckpt-service run`, on a cluster made by `ray start`, with MinIO. The seed fixes the faults and their order.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.distributed.fsdp import fully_shard

from ckpt_service import CheckpointError, ElasticSampler, RunClient, list_checkpoints, load
from tests.support.cluster.elastic import BATCH, SAMPLES, Tally, check_samples, steps_taken
from tests.support.cluster.hosts import NAMES, RayOnHosts, isolated, making_hosts
from tests.support.processes import COMMAND
from tests.support.waiting import until

KILLS = "kill Trainer", "kill Keeper", "kill Coordinator", "kill host"
FAULTS = *KILLS, "cut host", "cut host", "SIGTERM driver", "SIGUSR1 driver", "SIGTERM Trainer"


class Fit:
    """A regression whose result depends on every batch and on their order, and not on the number of ranks."""

    def __init__(self, mesh=None):
        torch.manual_seed(0)
        self.model, self.data = torch.nn.Linear(12, 6).double(), torch.randn(SAMPLES, 18).double()
        if mesh:
            fully_shard(self.model, mesh=mesh)
        # Slow enough that the first step still shows in the last.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)

    def step(self, batch, world_size=1):
        self.optimizer.zero_grad()
        errors = self.model(self.data[batch, :12]) - self.data[batch, 12:]
        (errors.square().sum() * world_size / BATCH).backward()
        self.optimizer.step()


class Task(Tally):
    def setup(self, ctx):
        state, self.fit = super().setup(ctx), Fit(ctx.mesh)
        self.batches = (self.fit.step(batch, ctx.world_size) or batch for batch in self.batches)
        return state | {"fit": self.fit.model, "fitter": self.fit.optimizer}


def unbroken(steps):
    fit, sampler = Fit(), ElasticSampler(SAMPLES, batch_size=BATCH)
    batches = sampler.batches(torch.utils.data.DataLoader(range(SAMPLES), batch_sampler=sampler))
    for _ in range(steps):
        fit.step(next(batches))
    return fit.model.state_dict()


class Job:
    def __init__(self, hosts):
        self.hosts, self.cluster, self.client = hosts, RayOnHosts(hosts), RunClient(hosts.url).__enter__()
        self.launch()

    def launch(self):
        options = "--workers=2:3", "--no-gpu", "--resource=slot=1", "--every-steps=15", "--memory-every-steps=1"
        task = "tests.soak_hosts:Task", f"--set=folder={self.hosts.folder}", f"--steps={10**9}", "--keep-last=3"
        self.driver = self.hosts.start("outside", *COMMAND, "run", self.hosts.url, *task, *options)

    def settle(self, world_size):
        """Wait until it has taken a few new snapshots on that many workers."""
        first = []

        def has_settled():
            assert self.driver.poll() is None, self.driver.output()
            if world_size == len(NAMES):
                self.cluster.revive()
            time.sleep(0.2)
            with suppress(CheckpointError):
                status = self.client.status()
                is_running = (status.state, status.world_size) == ("running", world_size) and status.snapshot_step
                first[:] = (first or [status.snapshot_step]) if is_running else []
                return is_running and status.snapshot_step > first[0] + 2

        until(has_settled, 240)

    def suffer(self, fault, host):
        how, victim = fault.split()
        if victim == "driver":
            (driver,) = self.hosts.processes("outside", "ckpt_service run")
            driver.send_signal(number := signal.Signals[how])
            assert self.driver.wait(30) == -number, self.driver.output()
            assert load(self.hosts.url)["steps"][-1] == steps_taken(self.hosts.folder)[-1], "a signal loses no step"
            self.launch()
        elif how == "cut":
            self.hosts.cut(host)
            self.settle(2)
            self.hosts.heal()
        elif victim == "host":
            self.hosts.kill(host)
        else:
            places = ("outside", *NAMES) if victim == "Coordinator" else [host]
            for process in [one for place in places for one in self.hosts.processes(place, f"ray::{victim}")]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)


def soak(hosts, faults, seed):
    rng, job = random.Random(seed), Job(hosts)
    plan = [fault for _ in range(faults) for fault in rng.sample(FAULTS, len(FAULTS))][:faults]
    for number, fault in enumerate(plan, 1):
        job.settle(3)
        time.sleep(rng.uniform(0, 2))
        print(f"fault {number}: {fault}, at step {steps_taken(hosts.folder)[-1]}", flush=True)
        job.suffer(fault, rng.choice(NAMES))
        time.sleep(1)
    job.settle(3)
    step = job.client.stop().step
    assert job.driver.wait(60) == 0
    for info in list_checkpoints(hosts.url):
        check_samples(load(info.path), info.step)
    found, wanted = load(hosts.url, step=step)["fit"], unbroken(step)
    error = max(float((found[name] - wanted[name]).abs().max()) for name in wanted)
    assert error < 1e-9 < 1e-7 < float((wanted["weight"] - unbroken(step - 1)["weight"]).abs().max())
    print(f"{faults} faults, {step} steps: each sample was used once, and the weights differ by {error:.1e} at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        with making_hosts(args.inside) as made:
            soak(made, args.faults, args.seed)
    else:
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")
        with tempfile.TemporaryDirectory() as folder:
            again = sys.executable, "-m", "tests.soak_hosts", *sys.argv[1:], f"--inside={folder}"
            sys.exit(subprocess.call(isolated(folder, *again)))
