"""A loop whose weight is the sum of the batches that it has been trained on, some of which are poisoned."""

import math
import random

import torch
from torch import nn


class Loader:
    def __init__(self):
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Troubled:
    """Batches are numbered from 1. One in `nans` ruins the weight, and one in `harms` raises the loss for good.

    The harm shows `delay` steps later. One in `noisy` has a high loss, and does no harm.
    """

    def __init__(self, nans=(), harms=(), noisy=(), delay=0, device="cpu"):
        self.nans, self.harms, self.noisy, self.delay = nans, harms, noisy, delay
        self.model = nn.Linear(1, 1, bias=False, device=device)
        nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.loader = Loader()
        self.state = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}
        self.state |= {"batches": [], "harmed_at": None}
        self.jumps = []

    @property
    def batches(self):
        """Those that the present weight has been trained on."""
        assert self.model.weight.item() == sum(self.state["batches"])
        return self.state["batches"]

    def train_step(self):
        state = self.state
        self.loader.position += 1
        batch = self.loader.position
        loss = 2 + random.Random(batch).gauss(0, 0.05) + 3 * (batch in self.noisy)
        if state["harmed_at"] is not None and len(state["batches"]) >= state["harmed_at"] + self.delay:
            loss += 3
        loss = self.model.weight.detach().sum() * 0 + loss
        self.model.weight.grad = torch.full_like(self.model.weight, math.nan if batch in self.nans else -batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        state["batches"] = [*state["batches"], batch]
        if batch in self.harms:
            state["harmed_at"] = len(state["batches"])
        return {"loss": loss}

    def train(self, ckpt, step, until_step, until_jumps=math.inf, after_step=lambda metrics: metrics):
        while step < until_step and len(self.jumps) < until_jumps:
            ended = step + 1
            step = ckpt.step(ended, after_step(self.train_step()))
            if step != ended:
                self.jumps.append((ended, step))
        return step
