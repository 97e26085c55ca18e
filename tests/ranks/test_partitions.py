"""Ranks that hold different things under one key: partitions, their own buffers and their own shards."""

import functools

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from ckpt_service import CheckpointError, load
from tests.support import resuming, zoo
from tests.support.offline import command
from tests.support.zoo import assert_same


@pytest.mark.parametrize("layout", ["fsdp1-orig", "fsdp2"])
def test_a_wrapper_with_a_state_dict_of_torchs_form_reshards(cpu_ranks, layout):
    def scenario(rank):
        def make(parameters):
            return resuming.timm_optim().Lookahead(zoo.adamw(parameters), k=2)

        saved, restored = zoo.build(rank, layout, 0, make), zoo.build(rank, "ddp", 1, make)
        saved.train(1, 2, 3)
        rank.restore(restored.state, rank.save(saved.state))
        assert restored.train(4, 5, 6) == pytest.approx(saved.train(4, 5, 6), rel=1e-5)

    cpu_ranks(2, scenario)


def test_a_zero_redundancy_optimizer_reshards_to_and_from_any_other_layout(ranks):
    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.01, foreach=False)

    def save(rank):
        job, other = zoo.build(rank, "ddp", optimizer=zero), zoo.build(rank, "fsdp2", seed=1)
        job.optimizer.param_groups[0]["lr"] = 0.02
        job.train(1, 2)
        rank.restore(other.state, rank.save(job.state))
        return rank.save(other.state), job.train(3, 4)

    def resume(rank, path):
        job = zoo.build(rank, "ddp", seed=2, optimizer=zero)
        rank.restore(job.state, path)
        assert 0 < len(job.optimizer.optim.state) < len(list(job.model.parameters()))
        return job.train(3, 4)

    path, losses = ranks(2, save)[0]
    assert ranks(3, resume, path) == [pytest.approx(losses, rel=1e-5)] * 3


class Metered(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.note = f"rank {number}"
        self.register_buffer("mean", torch.full((3,), float(number)))
        self.register_buffer("seen", torch.arange(2 * (number == 0)))
        self.register_buffer("mask", torch.ones(1000) * (number >= 0))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


@pytest.mark.parametrize("kind", ["sharded", "local"])
def test_buffers_and_extra_state_that_differ_come_back_to_their_rank(ranks, tmp_path, kind):
    def restore(rank, path):
        notes = rank.restore({"model": (model := Metered(-1).to(rank.device))}, path).notes
        assert model.mask.sum() == 1000
        return model.mean.tolist(), model.seen.tolist(), model.note, [note for note in notes if "lowest" in note]

    def save(rank):
        rank.save({"model": Metered(0).to(rank.device)}, kind)  # the plan for equal ones must not be used again
        return rank.save({"model": Metered(rank.number).to(rank.device)}, kind)

    path, lowest = ranks(2, save)[0], ([0, 0, 0], [0, 1], "rank 0")
    command("copy", path, tmp_path / "copy")
    for source in (path, str(tmp_path / "copy")):
        assert ranks(2, restore, source) == [(*lowest, []), ([1, 1, 1], [], "rank 1", [])]
    ((*found, (note,)),) = ranks(1, restore, path)
    assert tuple(found) == lowest and note.endswith("lowest rank's: model.mean, model.seen, model._extra_state")
    assert ("4.0 kB" if kind == "sharded" else "8.0 kB") in command("show", path).partition("model.mask")[2]


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_a_local_save_takes_shards_whose_optimizer_state_differs_in_dtype_and_fields(cpu_ranks, library):
    """Each quantizes the state of a shard only from 4,096 elements on, and the shards lie on both sides of that."""

    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed)
            if library == "torchao":
                from torchao.optim import AdamW8bit

                model = zoo.wrap(rank, nn.Linear(256, 31), "fsdp2")
            else:
                from bitsandbytes.optim import AdamW8bit

                model = zoo.wrap(rank, nn.Sequential(nn.Linear(256, 20), nn.Linear(20, 200)), "fsdp1-orig")
            return {"model": model, "optimizer": AdamW8bit(model.parameters(), lr=0.01)}

        def train(state, *steps):
            for step in steps:
                state["optimizer"].zero_grad()
                state["model"](torch.arange(256.0).mul(step).sin()).square().mean().backward()
                with torch.compiler.set_stance("force_eager"):
                    state["optimizer"].step()
            return zoo.whole(state["model"])

        saved, restored = make(0), make(1)
        train(saved, 1, 2)
        with pytest.raises(CheckpointError, match="kind='local'"):
            rank.save(saved)
        rank.restore(restored, path := rank.save(saved, "local"))
        assert_same(train(restored, 3, 4), train(saved, 3, 4))
        (first, *_) = restored["optimizer"].state.values()
        return path, sorted((name, type(getattr(item, "_local_tensor", item)).__name__) for name, item in first.items())

    (path, first), (_, second) = cpu_ranks(2, scenario)
    assert first != second
    command("verify", path)
    with pytest.raises(CheckpointError, match="different on each rank"):
        load(path)


class Holder:
    def __init__(self, optimizer):
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


class Rowwise(torch.optim.SGD):
    """It has state of a shape that no parameter has."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            squares = parameter.grad.square().unsqueeze(-1)
            total = self.state[parameter].setdefault("total", torch.ones_like(squares)).add_(squares)
            parameter.sub_(parameter.grad / total.squeeze(-1), alpha=0.1)


@pytest.mark.parametrize("make", [zoo.adamw, Rowwise])
def test_dtensors_in_a_holders_state_dict_come_back_as_dtensors(cpu_ranks, make):
    def scenario(rank):
        saved, restored = (zoo.build(rank, "fsdp2", seed, make) for seed in (0, 1))
        saved.train(1)
        path = rank.save({"model": saved.model, "holder": Holder(saved.optimizer)})
        assert rank.restore({"model": restored.model, "holder": Holder(restored.optimizer)}, path).notes == []
        assert all(
            isinstance(item, DTensor)
            for state in restored.optimizer.state.values()
            for item in state.values()
            if item.ndim
        )
        assert restored.train(2, 3) == saved.train(2, 3)

    cpu_ranks(2, scenario)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_checkpoint_of_plain_state_dicts_restores_into_live_objects_and_exports(cpu_ranks, tmp_path, is_nested):
    def scenario(rank):
        saved, restored = zoo.build(rank, "fsdp2"), zoo.build(rank, "fsdp1-orig", seed=1)
        saved.train(1)
        dicts = dict(zip(("model", "optimizer"), get_state_dict(saved.model, saved.optimizer), strict=True))
        path = rank.save(({"app": dicts} if is_nested else dicts) | {"epoch": 7}, step=5)
        assert rank.restore(restored.state | {"epoch": 0}, path).step == 5 and rank.state["epoch"] == 7
        assert_same(restored.whole(), saved.whole())
        return path, zoo.whole(saved.model)

    path, weights = cpu_ranks(2, scenario)[0]
    command("export", path, tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), weights | {"head.weight": weights["embed.weight"]})


def test_a_sharded_tensor_with_several_shards_on_a_rank_or_none_reshards(cpu_ranks):
    whole = torch.arange(24.0).view(6, 4)

    def scenario(rank):
        def spread(values, rows_by_rank):
            places = [
                (number, sharded_tensor.ShardMetadata([row, 0], [2, 4], f"rank:{number}/cpu"))
                for number, rows in enumerate(rows_by_rank)
                for row in rows
            ]
            own = [place for number, place in places if number == dist.get_rank()]
            shards = [sharded_tensor.Shard(values[place.shard_offsets[0] :][:2].clone(), place) for place in own]
            metadata = sharded_tensor.ShardedTensorMetadata([place for _, place in places], values.shape)
            return sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata)

        path, target = rank.save({"table": spread(whole, [[4, 0], [2]])}), spread(whole * 0, [[], [0, 2, 4]])
        rank.restore({"table": target}, path)
        assert rank.state["table"] is target
        assert torch.equal(load(rank.save({"table": target}))["table"], whole)

    cpu_ranks(2, scenario)
