"""The demo's task: a small transformer that learns the Python language reference, byte by byte."""

import itertools
import os
import signal
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset
from xxhash import xxh3_64

from ckpt_service.actors.group.trainer import TaskContext
from ckpt_service.state.sampler import ElasticSampler

CONTEXT = 64
WIDTH = 96
LAYERS = 2
BATCH = 24


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).log_softmax(-1)


class DemoTask:
    def setup(self, ctx: TaskContext) -> dict[str, Any]:
        torch.manual_seed(0)
        self.model = Model().to(ctx.device)
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=ctx.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=4e-3)
        text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
        samples = TensorDataset(text.unfold(0, CONTEXT + 1, CONTEXT))
        sampler = ElasticSampler(len(samples), batch_size=BATCH)
        self.sampler = sampler
        self.poisoned: int | None = None  # a place in the data
        self.steps: list[int] = []
        self.batches = sampler.batches(DataLoader(samples, batch_sampler=sampler))
        self.doomed: int | None = None
        self.began: dict[int, float] = {}
        self.ended: dict[int, float] = {}
        return {"model": self.model, "optimizer": self.optimizer, "sampler": sampler}

    def step(self, ctx: TaskContext) -> dict[str, float]:
        self.began[ctx.step] = time.perf_counter()
        text = next(self.batches)[0].to(ctx.device)
        loss = nn.functional.nll_loss(self.model(text[:, :-1]).transpose(1, 2), text[:, 1:])
        self.steps.append(ctx.step)
        if self.sampler.state_dict()["position"] == self.poisoned:
            loss = loss * torch.nan
        if (ctx.step, ctx.rank) == (self.doomed, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        metrics = {"loss": loss.item()}
        self.ended[ctx.step] = time.perf_counter()
        return metrics

    def doom(self, step: int) -> None:
        self.doomed = step

    def poison(self, batches_ahead: int) -> None:
        self.poisoned = self.sampler.state_dict()["position"] + batches_ahead * BATCH

    def rollbacks(self) -> list[tuple[int, int]]:
        """Each with the step that it has left, and the one that it has gone back to."""
        return [(left, resumed - 1) for left, resumed in itertools.pairwise(self.steps) if resumed <= left]

    def pauses(self) -> dict[int, float]:
        """The seconds between each step and the next."""
        return {step: self.began[step + 1] - ended for step, ended in self.ended.items() if step + 1 in self.began}

    def digest(self) -> tuple[int, str]:
        """Count and hash the weights and optimizer tensors, as PyTorch gathers them."""
        digest = xxh3_64()
        count = 0
        for parameter in self.model.parameters():
            for tensor in (parameter, *(item for _, item in sorted(self.optimizer.state[parameter].items()))):
                if isinstance(tensor, DTensor):
                    whole = tensor.full_tensor()
                else:
                    whole = tensor
                digest.update(whole.detach().cpu().numpy().tobytes())
                count += 1
        return count, digest.hexdigest()
