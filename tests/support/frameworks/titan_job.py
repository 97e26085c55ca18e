"""Torchtitan's real containers and manager, in the order of its trainer's calls, over pipeline stages or FSDP."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchtitan.components import checkpointer
from torchtitan.components.optim.ema import EMA
from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

from ckpt_service.integrations.torchtitan import CheckpointManager
from tests.support import zoo
from tests.support.frameworks import record

LAYERS, STEPS = 4, 9


class Stage(nn.Module):
    """Keeps its layers' global numbers."""

    def __init__(self, numbers, seed):
        super().__init__()
        self.layers = nn.ModuleDict()
        for number in numbers:
            torch.manual_seed(seed + number)
            self.layers[str(number)] = nn.Linear(5, 5)

    def forward(self, hidden):
        for layer in self.layers.values():
            hidden = nn.functional.dropout(layer(hidden).tanh(), 0.2)
        return hidden.square().mean()


class Progress:
    """Has the state of the engine, or with a `name` that of a data-parallel rank's loader."""

    def __init__(self, name="step"):
        self.name, self.count = name, 0

    def state_dict(self):
        return {self.name: self.count}

    def load_state_dict(self, state):
        self.count = state[self.name]


class Job:
    """`stages` lists the layers of each of this rank's parts. Each part has a loss of its own."""

    def __init__(self, folder, stages=(range(LAYERS),), mesh=None, stock=False, seed=0, ema=True, **config):
        parts = self.parts = [Stage(numbers, seed) for numbers in stages]
        for part in parts if mesh else ():
            fully_shard(part, mesh=mesh)
        groups = [AdamW.Config(pattern=pattern, lr=0.01) for pattern in ("bias", ".*")]
        self.optimizers = OptimizersContainer.Config(optimizers=groups).build(model_parts=parts)
        self.schedulers = LRSchedulersContainer.Config(warmup_steps=2).build(
            optimizers=self.optimizers, training_steps=STEPS
        )
        self.ema = EMA.Config(decays=[0.5]).build(model_parts=parts) if ema else None
        self.engine, self.loader = Progress(), Progress(f"dp_rank_{mesh.get_local_rank() if mesh else 0}")
        kind = checkpointer.CheckpointManager if stock else CheckpointManager
        self.manager = kind.Config(**{"interval": 3} | config).build(
            model_parts=parts,
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=self.ema,
            extra_states={"train_state": self.engine, "dataloader": self.loader},
            sd_adapter=None,
            base_folder=str(folder),
        )
        torch.manual_seed(seed + int(os.environ.get("RANK", 0)))
        self.batches = []

    def train(self, actions=(), load_step=-1):
        actions = dict(actions)
        try:
            self.manager.load(load_step)
            while self.engine.count < STEPS:
                actions.pop(self.engine.count, lambda: None)()
                self.optimizers.zero_grad()
                for _ in range(2):
                    self.loader.count += 1
                    (loss := sum(part(torch.rand(3, 5) + self.loader.count) for part in self.parts)).backward()
                    self.batches.append([self.engine.count + 1, self.loader.count, loss.item()])
                self.manager.maybe_wait_for_staging()
                self.optimizers.step()
                self.schedulers.step()
                self.engine.count += 1
                self.ema.step(self.engine.count) if self.ema else None
                self.manager.save(self.engine.count, last_step=self.engine.count == STEPS)
        finally:
            self.manager.close()
        return self

    def whole(self):
        """By the names of torchtitan's own state dicts."""
        states = {"optimizer": self.optimizers.state_dict(), "ema": self.ema.state_dict() if self.ema else {}}
        states["model"] = {name: tensor for part in self.parts for name, tensor in part.state_dict().items()}
        return {
            f"{key}.{name}": zoo.full(item) if torch.is_tensor(item) else item
            for key, state in states.items()
            for name, item in state.items()
            if not name.endswith("param_names")
        }


def main(folder, stock=False, kill_after=None, seed=0):
    def kill():
        job.manager._rank.settle()
        record(folder, job.batches)
        dist.barrier()
        os.kill(os.getpid(), 9)

    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **alone)
    job = Job(folder, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)), stock=stock, seed=seed)
    record(folder, job.train({kill_after: kill}).batches)
    dist.destroy_process_group()
