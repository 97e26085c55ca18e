"""The situations that this project was started for. Those about foreign files are with the readers."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1

from ckpt_service import load
from tests.support import zoo
from tests.support.zoo import assert_same


def test_a_local_save_of_convolutions_with_momentum_resumes_exactly(ranks):
    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed)
            layers = [nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 2, 3), nn.Flatten()]
            model = zoo.wrap(rank, nn.Sequential(*layers, nn.Linear(8, 1)), "fsdp1", units=(nn.Conv2d,))
            return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        def train(model, optimizer, steps):
            losses = []
            for step in steps:
                images = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(10 * step + rank.number))
                optimizer.zero_grad()
                loss = model(images.to(rank.device)).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            return losses

        model, optimizer = make(0)
        train(model, optimizer, [1, 2])
        saved = zoo.whole(model, optimizer)
        path = rank.save({"model": model, "optimizer": optimizer}, "local")
        losses = train(model, optimizer, [3, 4])
        model, optimizer = make(1)
        rank.restore({"model": model, "optimizer": optimizer}, path)
        assert_same(zoo.whole(model, optimizer), saved)
        assert train(model, optimizer, [3, 4]) == losses
        return saved

    first, second = ranks(2, scenario)
    assert "0.weight/momentum_buffer" in first
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])


class Counts(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.register_buffer("offset", torch.randn(3))
        self.inner = inner

    def forward(self, x):
        return (self.inner(x) if self.inner else x) + self.offset


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-orig", "fsdp2"])
@pytest.mark.parametrize("has_parameters", [True, False])
def test_modules_with_only_buffers_get_them_back_on_the_right_device(ranks, layout, has_parameters):
    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed)
            return Counts(nn.Sequential(Counts(), *[nn.Linear(3, 3)] * has_parameters))

        reference = make(0)
        path = rank.save({"model": zoo.wrap(rank, make(0), layout, units=(nn.Linear,))})
        model = zoo.wrap(rank, make(1 + rank.number), layout, units=(nn.Linear,))
        rank.restore({"model": model}, path)
        output = model(torch.ones(3, device=rank.device))
        assert [buffer.device for buffer in model.buffers()] == [rank.device] * 2
        assert_same(zoo.whole(model), zoo.whole(reference))
        torch.testing.assert_close(output.cpu(), reference(torch.ones(3)))

    ranks(2, scenario)


@pytest.mark.sweep("cpu-fsdp1")
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-orig", "fsdp2"])
def test_activation_checkpointing_changes_no_name(ranks, layout):
    def scenario(rank):
        def make(seed, when, where):
            def is_chosen(module):
                if where == "inside":
                    return isinstance(module, nn.Linear) and module.bias is not None
                if where == "outside" and when == "after" and layout != "fsdp2":
                    return isinstance(module, FSDP1) and isinstance(module.module, zoo.Block)
                return isinstance(module, zoo.Block)

            torch.manual_seed(seed)
            model = zoo.Net()
            if when == "before":
                apply_activation_checkpointing(model, check_fn=is_chosen)
            model = zoo.wrap(rank, model, layout)
            if when == "after":
                apply_activation_checkpointing(model, check_fn=is_chosen)
            assert any("CheckpointWrapper" in type(module).__name__ for module in model.modules())
            return zoo.Job(model, zoo.adamw(model.parameters()), rank.device)

        variants = [
            ("before", "inside"),
            ("before", "outside"),
            ("after", "inside"),
            ("after", "around"),
            ("after", "outside"),
        ]
        jobs, saved = [make(seed, *variant) for seed, variant in enumerate(variants)], []
        for job in jobs:
            job.train(1)
            saved.append((rank.save(job.state), job.whole()))
        for job in jobs:
            for path, whole in saved:
                rank.restore(job.state, path)
                assert_same(job.whole(), whole)
        return saved

    for path, whole in ranks(2, scenario)[0]:
        assert_same(zoo.from_load(load(path)), whole)
