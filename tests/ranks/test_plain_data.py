"""Plain tensors and data keep their bits and their types, or are refused by their path."""

import argparse
import collections
import math

import numpy as np
import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, PerRank, load
from tests.support.zoo import assert_same


def test_every_dtype_with_plain_bytes_keeps_its_bits(ranks):
    def scenario(rank):
        dtypes = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and "q" not in str(kind)}
        assert {torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.uint64} < dtypes
        noise = torch.Generator().manual_seed(0)

        def make(dtype, high):
            raw = torch.randint(min(high, 2 if dtype == torch.bool else 256), (5, 3 * dtype.itemsize), generator=noise)
            return raw.to(rank.device, torch.uint8).view(dtype)

        saved, restored = ({str(dtype): make(dtype, high) for dtype in sorted(dtypes, key=str)} for high in (256, 1))
        path = rank.save(
            {"listed": saved, "strided": {name: t.t() for name, t in saved.items()}, "own": PerRank(saved)}
        )
        rank.restore({"listed": restored, "strided": None, "own": PerRank(None)}, path)
        turned_back = {name: tensor.t() for name, tensor in rank.state["strided"].items()}
        for found in (restored, turned_back, rank.state["own"].value):
            for name, tensor in saved.items():
                bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}[
                    tensor.itemsize
                ]
                assert (found[name].dtype, found[name].device) == (tensor.dtype, rank.device)
                assert_same({name: found[name].view(bits)}, {name: tensor.view(bits)})

    ranks(2, scenario)


def test_plain_data_keeps_its_types(ranks):
    def scenario(rank):
        data = {
            7: (1, [2.5, {3}], frozenset({"a"}), None, True),
            (1, "b"): -(10**40),
            "bytes": b"\0\xff",
            "counts": collections.Counter("abca"),
            "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
            "scalar": np.float32(0.1),
            "torch": (torch.bfloat16, torch.Size([2, 3])),
            "nested": [{"deep": (torch.arange(3, device=rank.device),)}],
            "nan": math.nan,
        }
        path = rank.save({"data": data})
        rank.restore({"data": None}, path)
        assert repr(rank.state["data"]) == repr(data)
        assert load(path)["data"]["nested"][0]["deep"][0].tolist() == [0, 1, 2]

    ranks(2, scenario)


def test_a_tensor_that_aliases_the_model_does_not_overwrite_it(cpu_ranks):
    def scenario(rank):
        model, best, other = nn.Linear(2, 2), nn.Linear(2, 2).state_dict(), nn.Linear(2, 2)
        rank.restore({"model": other, "best": other.state_dict()}, rank.save({"model": model, "best": best}))
        assert_same(other.state_dict(), model.state_dict())
        assert_same(rank.state["best"], best)

    cpu_ranks(1, scenario)


def test_what_needs_pickle_is_refused_by_its_path_on_every_rank(cpu_ranks):
    def scenario(rank):
        state = {"config": {"runs": [0, argparse.ArgumentParser() if rank.number else 1]}}
        with pytest.raises(
            CheckpointError, match=r"state\['config'\]\['runs'\]\[1\]: a argparse.ArgumentParser .* plain data"
        ):
            rank.save(state)

    cpu_ranks(2, scenario)


@pytest.mark.parametrize("kind", ["sharded", "local"])
def test_unmarked_data_that_differs_between_ranks_fails_the_save(ranks, kind):
    def scenario(rank):
        for seen in (rank.number, torch.full((3,), rank.number, device=rank.device)):
            with pytest.raises(CheckpointError, match=r"differs between ranks: seen \(ranks 0 and 1\).* PerRank"):
                rank.save({"same": 1, "seen": seen}, kind)
        rank.save({"reordered": dict([("a", 1), ("b", 2)][:: 1 - 2 * rank.number])}, kind)

    ranks(2, scenario)
