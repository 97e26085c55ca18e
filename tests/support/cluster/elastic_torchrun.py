"""`torchrun --max-restarts` on test hosts, with its rendezvous outside them, so that any host may be lost."""

import sys
import uuid

import torch.distributed as dist

from tests.support.cluster import restarting
from tests.support.cluster.hosts import ADDRESSES
from tests.support.processes import TORCHRUN, run
from tests.support.waiting import until

_PATIENCE_S = 240
# In a store that torchrun keeps, gloo may find the addresses of the ranks before, and fail.
NEW_STORES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


class ElasticJob:
    """Runs `script`, which takes the arguments of restarting.py, with one rank on each host."""

    def __init__(self, hosts, nnodes, *arguments, script=restarting.__file__):
        self._hosts = hosts
        self._script = script
        self.folder = hosts.folder / uuid.uuid4().hex
        self.folder.mkdir()
        self.url = f"{hosts.url}/{self.folder.name}"
        self._rendezvous = dist.TCPStore(ADDRESSES["outside"], 0, is_master=True, wait_for_workers=False)
        self._command = (
            *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={nnodes}", "--max-restarts=9"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=outside:{self._rendezvous.port}", "--rdzv-id=job"),
            "--rdzv-conf=last_call_timeout=5,keep_alive_interval=2",
            *(script, self.folder, self.url, *arguments),
        )
        self.launchers = {}

    def add(self, host):
        self.launchers[host] = self._hosts.start(host, *self._command, **NEW_STORES)

    def steps(self):
        return restarting.finished_steps(self.folder)

    def rank_on(self, host):
        (rank,) = self._hosts.processes(host, f"-u {self._script}")
        return rank

    def train(self, steps):
        """Wait until the newest start has made so many steps, and return the last."""

        def has_trained():
            done = self.steps()
            return len(done) >= steps and done[-steps].start == done[-1].start and done[-1]

        return until(has_trained, _PATIENCE_S)

    def resumed(self, before):
        """Wait for the start after that of the step `before`. Returns the steps on either side of the restart."""
        first = until(lambda: [step for step in self.steps() if step.start > before.start], _PATIENCE_S)[0]
        return [step for step in self.steps() if step.start == before.start][-1], first


def unbroken_losses(folder, steps, ranks):
    """Give the loss of each step, by its number, in a run that nothing disturbs."""
    (own := folder / uuid.uuid4().hex).mkdir()
    run(*TORCHRUN, f"--nproc-per-node={ranks}", restarting.__file__, own, own / "run", f"--steps={steps}", "--step-s=0")
    return {step.step: step.loss for step in restarting.finished_steps(own)}
