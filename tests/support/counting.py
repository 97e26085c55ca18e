"""A job whose every number tells its step, so that a mix of two steps shows."""

import torch
from torch.distributed.fsdp import fully_shard

from ckpt_service import PerRank


class Counting:
    def __init__(self, mesh=None):
        self.model = torch.nn.Linear(5, 6, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        if mesh:
            fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1, maximize=True)
        own = PerRank(0, lambda old, *_: old[0])
        self.state = {"model": self.model, "optimizer": self.optimizer, "count": 0, "own": own}

    def step(self):
        """With no collective, so that the ranks can be any number of steps apart."""
        self.model.weight.grad = torch.ones_like(self.model.weight)
        self.optimizer.step()
        self.state["count"] += 1
        self.state["own"].value += 1

    def steps(self):
        weight = self.model.weight.detach()
        local = weight.to_local() if hasattr(weight, "to_local") else weight
        return {*local.flatten().tolist(), self.state["count"], self.state["own"].value}


def steps_in(loaded):
    return {*loaded["model"]["weight"].flatten().tolist(), loaded["count"], *loaded["own"]}
