"""Training a small model with a break, and comparing it with a run that had none."""

import functools
import importlib
import importlib.util
import random
import sys
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests.support import zoo
from tests.support.local import Checkpointer

BEFORE, AFTER = range(3), range(3, 7)


@functools.cache
def timm_optim():
    """Without timm's models, which need torchvision. The optimizers use them only to group layers for decay."""
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    sys.modules["timm.models"] = SimpleNamespace(group_parameters=None)
    try:
        return importlib.import_module("timm.optim")
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))


def seeded(build, seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return build()


def train(state, optimizer, steps, width=None):
    model = state["model"]
    width = width or next(model.parameters()).shape[-1]
    for step in steps:
        optimizer.zero_grad()
        (model(torch.randn(4, width, generator=torch.Generator().manual_seed(step))) - 1).square().mean().backward()
        optimizer.step()
    return zoo.whole(model)


def assert_resumes(url, build, train=train, **options):
    """`build` gives a state and its optimizer. Returns the notes of the restore."""
    expected = train(*seeded(build, 0), [*BEFORE, *AFTER], **options)
    state, optimizer = seeded(build, 0)
    with Checkpointer(url, state) as ckpt:
        ckpt.restore()
        train(state, optimizer, BEFORE, **options)
        ckpt.save(len(BEFORE)).wait()
    state, optimizer = seeded(build, 1)
    with Checkpointer(url, state) as ckpt:
        notes = ckpt.restore().notes
    zoo.assert_same(train(state, optimizer, AFTER, **options), expected)
    return notes
