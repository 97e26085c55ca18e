"""The run that other tools' checkpoints are taken from, and what must be true after restoring one."""

import pytest
import torch

from tests.support import zoo

STEPS, NEXT_STEPS = (1, 2), (3, 4)
LAYOUTS = [(2, "fsdp1"), (3, "fsdp1-orig"), (2, "fsdp2")]


class Net(zoo.Net):
    """Tied weights, and three blocks of one shape, the middle one frozen."""

    def __init__(self):
        super().__init__()
        self.blocks.append(zoo.Block())
        self.blocks[1].requires_grad_(False)


def plain_job(optimizer=zoo.adamw):
    torch.manual_seed(0)
    model = Net()
    return zoo.Job(model, optimizer(model.parameters()), torch.device("cpu"))


def outcome(job):
    """The state now, and the losses of the next steps."""
    return {"whole": job.whole(), "losses": job.train(*NEXT_STEPS)}


def check_restore(rank, layout, source, expected, optimizer=zoo.adamw):
    job = zoo.build(rank, layout, seed=7, optimizer=optimizer, model=Net)
    restored = rank.restore(job.state, source)
    zoo.assert_same(job.whole(), expected["whole"])
    assert job.train(*NEXT_STEPS) == pytest.approx(expected["losses"], rel=1e-5)
    return restored
