"""A model that is too wide for its staging buffers, so that a held upload keeps its copy in flight."""

import torch
import torch.distributed as dist
from torch import nn

from ckpt_service import Staging, load
from tests.support import zoo

# Two small buffers, so that a held upload keeps the late copy in flight.
TIGHT = Staging(host_bytes=256 << 10)


class Wide(zoo.Net):
    def __init__(self):
        super().__init__()
        self.ballast = nn.Parameter(torch.randn(300_000))

    def forward(self, words):
        return super().forward(words) + self.ballast.square().mean() * torch.arange(zoo.WORDS, device=words.device)


def saved_whole(path):
    model = Wide()
    optimizer, loaded = zoo.adamw(model.parameters()), load(path, only=["model", "optimizer"])
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    return zoo.whole(model, optimizer)


def switch(action):
    """Change the gate when all ranks have got this far."""
    dist.barrier()
    action()
    dist.barrier()
