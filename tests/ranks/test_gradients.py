"""Gradients are in no checkpoint: a restore drops them, and a save that leaves some out says so."""

import contextlib

import pytest
import torch

from tests.support import logs
from tests.support.local import Checkpointer
from tests.support.zoo import assert_same, build

LAYOUTS = ["plain", "ddp", "fsdp1", "fsdp1-orig", "fsdp2", "fsdp2-mixed"]


@contextlib.contextmanager
def unsynchronised(model):
    """The first passes of a window, as people write them."""
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield


def window(job, *batches):
    for batch in batches:
        job.loss(batch).backward()
    job.optimizer.step()
    job.optimizer.zero_grad()


@pytest.mark.sweep("cpu-ddp", "cpu-fsdp1", "cpu-fsdp2-mixed")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rollback_from_a_nan_leaves_no_gradient_behind(ranks, layout):
    def scenario(rank):
        job, unbroken = build(rank, layout), build(rank, layout)
        window(job, 1, 2), window(unbroken, 1, 2)
        path = rank.save(job.state)
        (job.loss(3) * torch.nan).backward()
        with unsynchronised(job.model):
            (job.loss(4) * torch.nan).backward()
        rank.restore(job.state, path)
        window(job, 3, 4), window(unbroken, 3, 4)
        assert_same(job.whole(), unbroken.whole())

    ranks(2, scenario)


@pytest.mark.parametrize("layout", ["plain", "fsdp1-orig", "fsdp2"])
def test_only_a_save_inside_a_window_of_accumulation_warns_and_only_once(cpu_ranks, tmp_path, layout):
    def scenario(rank):
        job = build(rank, layout)
        with logs.captured() as lines, Checkpointer(tmp_path, job.state) as ckpt:
            job.train(1)
            ckpt.save(1)
            with torch.no_grad():
                job.loss(9)
            ckpt.save(2)
            job.optimizer.zero_grad(set_to_none=False)
            ckpt.save(3)
            with unsynchronised(job.model):
                job.loss(2).backward()
            ckpt.save(4), ckpt.save(5)
        return [line.partition(" of gradient")[0] for line in lines]

    assert cpu_ranks(2, scenario) == [["step 4 is saved inside a window"], []]
