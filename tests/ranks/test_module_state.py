"""Whatever a module holds beside plain weights: meta tensors, extra state and master weights."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.zoo import assert_same, build


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("frequencies", torch.arange(1.0, 5.0), persistent=False)
        self.register_buffer("cache", torch.zeros(1 << 15), persistent=False)


def test_nothing_from_the_meta_device_stays_uninitialised_in_silence(ranks, tmp_path):
    def scenario(rank):
        torch.manual_seed(0)
        reference = Rotary()
        with Checkpointer(tmp_path, {"model": reference}) as ckpt:
            path = ckpt.save(1).wait().path
        assert set(load(path)["model"]) == {"linear.weight", "linear.bias"}
        with torch.device("meta"):
            model = fully_shard(Rotary(), mesh=rank.mesh(rank.size))
        with pytest.raises(CheckpointError, match=r"model.\w+ is on the meta device .* to_empty"):
            rank.restore({"model": model}, path)
        model.to_empty(device=rank.device).frequencies.fill_(-1)
        model.cache.zero_()
        with pytest.raises(CheckpointError, match=r"buffers='saved' .*: model.frequencies\n"):
            rank.restore({"model": model}, path)
        model.frequencies.copy_(reference.frequencies)
        assert rank.restore({"model": model}, path).notes == []
        assert torch.equal(zoo.full(model.linear.weight), reference.linear.weight)

    ranks(2, scenario)


class Calibrated(nn.Linear):
    def __init__(self, history=None):
        super().__init__(3, 3)
        self.history = history

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Packed(nn.Linear):
    """Adds to its state dict, as quantized layers do."""

    def __init__(self, scale):
        super().__init__(3, 3)
        self.scale = scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.scale

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.scale = state_dict.pop(prefix + "scale")
        super()._load_from_state_dict(state_dict, prefix, *args)


@pytest.mark.parametrize("layout", ["plain", "fsdp1", "fsdp2"])
def test_extra_state_round_trips(ranks, layout):
    def scenario(rank):
        saved = nn.Sequential(Calibrated({"peaks": torch.tensor([1.5, 2.5]), "calls": (1, 2)}))
        path = rank.save({"model": zoo.wrap(rank, saved, layout.replace("plain", "ddp"), units=(Calibrated,))})
        layer = Calibrated()
        rank.restore({"model": zoo.wrap(rank, nn.Sequential(layer), layout, units=(Calibrated,))}, path)
        assert (layer.history["peaks"].tolist(), layer.history["calls"]) == ([1.5, 2.5], (1, 2))
        nn.Sequential(layer := Calibrated()).load_state_dict(load(path)["model"])
        assert layer.history["calls"] == (1, 2)

    ranks(2, scenario)


def test_what_a_module_adds_to_its_state_dict_round_trips(cpu_ranks):
    def scenario(rank):
        saved, restored = nn.Sequential(Packed(torch.tensor(0.25))), nn.Sequential(Packed(torch.tensor(1.0)))
        rank.restore({"model": restored}, rank.save({"model": saved}))
        assert_same(restored.state_dict(), saved.state_dict())

    cpu_ranks(1, scenario)


@pytest.mark.parametrize("layout", ["fsdp1-bf16", "fsdp1-mixed-orig", "fsdp1-noshard-bf16", "fsdp2-mixed"])
def test_mixed_precision_saves_the_master_weights(ranks, layout):
    def scenario(rank):
        job = build(rank, layout)
        job.loss(1)
        return rank.save(job.state)

    torch.manual_seed(0)
    reference, loaded = dict(zoo.Net().named_parameters()), load(ranks(2, scenario)[0])["model"]
    assert_same({name: loaded[name] for name in reference}, reference)


@pytest.mark.sweep("cpu-fsdp1-True", "cpu-fsdp1-gradop-orig-True", "cpu-fsdp2-kept-False")
# With mixed precision, stock FSDP1 cannot train after a pass with gradients on and no backward.
@pytest.mark.parametrize(
    ("layout", "grad"),
    [
        *itertools.product(["fsdp1", "fsdp1-gradop", "fsdp1-gradop-orig", "fsdp2-kept"], [False, True]),
        ("fsdp1-gradop-bf16", False),
        ("fsdp1-noshard-bf16", False),
    ],
)
def test_an_evaluation_pass_before_a_save_or_a_restore_changes_nothing(ranks, layout, grad):
    def scenario(rank):
        def evaluate(job):
            with torch.set_grad_enabled(grad):
                return job.loss(9).item()

        job, twin = build(rank, layout), build(rank, layout)
        job.train(1), twin.train(1)
        loss = evaluate(job)
        path = rank.save(job.state)
        assert_same(zoo.from_load(load(path)), twin.whole())
        other = build(rank, layout, seed=7)
        assert evaluate(other) != loss
        rank.restore(other.state, path)
        assert evaluate(other) == loss
        assert other.train(2, 3) == twin.train(2, 3)

    ranks(2, scenario)
