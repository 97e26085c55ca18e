"""Restores that would succeed and give other values: non-persistent buffers and casts."""

import math

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, follow, load
from ckpt_service.integrations import dcp
from tests.support.local import Checkpointer
from tests.support.offline import command


class Rotary(nn.Linear):
    def __init__(self, theta=1e4, positions=4096):
        super().__init__(2, 2)
        frequencies = theta ** -torch.linspace(0, 1, 32)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("table", torch.outer(torch.arange(positions), frequencies).cos(), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)


def saved(url, model, change=lambda: None):
    with Checkpointer(url, {"model": model}) as ckpt:
        change()
        ckpt.save(1).wait()


def restored(url, state, strict=True, **options):
    with Checkpointer(url, state, read_only=True, **options) as ckpt:
        return ckpt.restore(strict=strict).notes


@pytest.mark.parametrize("name", ["frequencies", "table"])
def test_a_constant_buffer_that_differs_fails_a_strict_restore_whatever_its_size(tmp_path, device, name):
    saved(tmp_path, truth := Rotary().to(device))
    model = Rotary().to(device)
    getattr(model, name).zero_()
    with pytest.raises(CheckpointError, match=rf"buffers='live' .*: model\.{name}"):
        restored(tmp_path, {"model": model})
    with pytest.raises(CheckpointError, match="buffers='live'"):
        next(follow(tmp_path)).load_into(model)
    assert not torch.equal(model.weight, truth.weight)
    for options in ({"strict": False}, {"buffers": "live"}):
        (note,) = restored(tmp_path, {"model": model}, **options)
        assert f"model.{name}" in note and torch.equal(model.weight, truth.weight) and not getattr(model, name).any()
    if name == "table":
        with pytest.raises(CheckpointError, match="too large to have been saved whole"):
            restored(tmp_path, {"model": model}, buffers="saved")
    else:
        restored(tmp_path, {"model": model}, buffers="saved")
        assert torch.equal(model.frequencies, truth.frequencies)


@pytest.mark.parametrize(
    "rounding", [lambda one: one.bfloat16(), lambda one: one.half().float(), lambda one: one * (1 + 1e-6)]
)
def test_rounding_a_buffer_that_varied_and_a_longer_table_fail_nothing(tmp_path, rounding):
    first = Rotary()
    saved(tmp_path, first, lambda: first.calls.add_(5))
    model = Rotary(positions=8192)
    model.frequencies = rounding(model.frequencies)
    assert "model.calls" in " ".join(restored(tmp_path, {"model": model})) and model.calls == 0
    restored(tmp_path, {"model": model}, buffers="saved")
    assert model.calls == 5


def test_a_buffer_that_mixed_precision_has_cast_is_still_constant(tmp_path):
    saved(tmp_path, model := Rotary(), model.bfloat16)
    restored(tmp_path, {"model": Rotary()})
    with pytest.raises(CheckpointError, match=r"model\.frequencies"):
        restored(tmp_path, {"model": Rotary(theta=5e5)})


def test_each_rank_is_held_to_its_own_constants(cpu_ranks, tmp_path):
    def scenario(rank):
        torch.manual_seed(0)
        saved(tmp_path, Rotary(theta=10 + rank.number))
        assert restored(tmp_path, {"model": Rotary(theta=10 + rank.number)}) == []
        with pytest.raises(CheckpointError, match=r"(?s)on rank 1: .*model\.frequencies"):
            restored(tmp_path, {"model": Rotary(theta=10)})

    cpu_ranks(2, scenario)
    assert "initialise them" in restored(tmp_path, {"model": Rotary(theta=99)})[0]


def holder(values, dtype=None):
    module = nn.Module()
    module.register_buffer("first", torch.zeros(1) if dtype else torch.ones(1))
    module.register_buffer("values", torch.zeros_like(values, dtype=dtype) if dtype else values)
    return module


@pytest.mark.parametrize(
    ("fitting", "beyond", "saved_as", "dtype"),
    [
        (65519, 65520, torch.float32, torch.float16),
        (-6e4, -1e5, torch.bfloat16, torch.float16),
        (1e38, 1e39, torch.float64, torch.float32),
        (3.39e38, 3.4e38, torch.float32, torch.bfloat16),
        (448, 500, torch.float16, torch.float8_e4m3fn),
        (2**31 - 1, 2**31, torch.int64, torch.int32),
        (0, -1, torch.int8, torch.uint8),
        (2048, 10**6, torch.int64, torch.float16),
    ],
)
def test_a_cast_that_overflows_fails_and_one_that_rounds_does_not(tmp_path, device, fitting, beyond, saved_as, dtype):
    others = [math.nan] if saved_as.is_floating_point else []
    for name, value in (("fits", fitting), ("beyond", beyond)):
        saved(tmp_path / name, holder(values := torch.tensor([1, value, *others], dtype=saved_as)))
    model = holder(values, dtype).to(device)
    with pytest.raises(CheckpointError, match=r"model\.values cannot be cast .* would overflow"):
        restored(tmp_path / "beyond", {"model": model})
    assert model.first == 0 or dtype is torch.bfloat16, "it fails before anything is written"
    restored(tmp_path / "fits", {"model": model})
    assert model.values[1].item() == torch.tensor(fitting, dtype=saved_as).to(dtype).item()


def test_every_other_reader_refuses_such_a_cast_too_and_keeps_an_infinity(tmp_path):
    saved(url := tmp_path / "run", holder(values := torch.tensor([1e6, -math.inf])))
    assert "would overflow" in command("export", url, tmp_path / "out", "--dtype=float16", status=1)
    version = next(follow(url))
    for read in (
        lambda: list(version.tensors(torch.float16)),
        lambda: version.load_into(holder(values, torch.float16)),
        lambda: dcp.load({"model": holder(values, torch.float16)}, checkpoint_id=url),
    ):
        with pytest.raises(CheckpointError, match="would overflow"):
            read()
    saved(tmp_path / "mask", holder(torch.tensor([0, -math.inf])))
    restored(tmp_path / "mask", {"model": (model := holder(values, torch.float16))})
    assert model.values.tolist() == load(tmp_path / "mask")["model"]["values"].tolist()
