"""Buffers and parameters that differ between replicas are never mixed."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.zoo import assert_same


def test_running_statistics_come_back_to_their_rank_or_else_are_the_lowest_ranks(ranks):
    def make(rank):
        torch.manual_seed(0)
        return zoo.wrap(rank, nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), "fsdp2", units=(nn.Linear,))

    def save(rank):
        model = make(rank)
        model(torch.randn(5, 3, device=rank.device) + rank.number)
        return {kind: rank.save({"model": model}, kind) for kind in ("sharded", "local")}, model[
            1
        ].running_mean.tolist()

    def restore(rank, path):
        rank.restore({"model": (model := make(rank))}, path)
        return model[1].running_mean.tolist()

    (paths, first), (_, second) = ranks(2, save)
    assert first != second
    assert ranks(2, restore, paths["local"]) == [first, second]
    assert ranks(2, restore, paths["sharded"]) == [first, second]
    assert ranks(3, restore, paths["local"]) == [first] * 3


def test_parameters_that_differ_between_ranks_are_never_mixed(ranks):
    def make(rank, shift):
        torch.manual_seed(0)
        model = nn.Linear(100, 50).to(rank.device)
        model.weight.data[7, 9] += shift
        return model

    def save(rank):
        model = make(rank, rank.number)
        with pytest.raises(CheckpointError, match=r"replicas differ between ranks: model.weight .* kind='local'"):
            rank.save({"model": model})
        path = rank.save({"model": model}, "local")
        rank.restore({"model": (other := make(rank, 5))}, path)
        assert_same(other.state_dict(), model.state_dict())
        return path

    def restore(rank, path):
        with pytest.raises(CheckpointError, match=r"different on each of the 2 ranks .*: model.weight"):
            rank.restore({"model": make(rank, 0)}, path)

    path = ranks(2, save)[0]
    ranks(1, restore, path)
    with pytest.raises(CheckpointError, match=r"model.weight .* is different on each rank"):
        load(path)


@pytest.mark.parametrize("wrapper", ["fsdp2 sub-mesh", "ddp subgroup", "fsdp1 subgroup", "ddp hook", "hsdp"])
def test_no_wrapper_is_trusted_to_keep_replicas_equal(cpu_ranks, wrapper):
    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed + rank.number)
            mesh, model = rank.mesh(2, 1, names=("ep", "dp")), nn.Linear(3, 3)
            if wrapper == "ddp hook":
                (model := DistributedDataParallel(model)).register_comm_hook(None, noop_hook)
            elif wrapper == "ddp subgroup":
                model = DistributedDataParallel(model, process_group=mesh["dp"].get_group())
            elif wrapper == "fsdp1 subgroup":
                model = zoo.FSDP1(model, mesh["dp"].get_group(), device_id=rank.device, use_orig_params=True)
            else:
                fully_shard(model, mesh=mesh if wrapper == "hsdp" else mesh["dp"])
            optimizer = zoo.adamw(model.parameters())
            model(torch.randn(2, 3)).square().sum().backward()
            optimizer.step()
            return {"model": model, "optimizer": optimizer}

        saved, restored = make(0), make(7)
        with pytest.raises(CheckpointError, match=r"replicas differ between ranks: .*model.weight .* kind='local'"):
            rank.save(saved)
        rank.restore(restored, path := rank.save(saved, "local"))
        assert_same(zoo.whole(*restored.values()), zoo.whole(*saved.values()))
        with pytest.raises(CheckpointError, match="only the same layout can restore"):
            rank.restore({"model": fully_shard(nn.Linear(3, 3), mesh=rank.mesh(2))}, path)

    cpu_ranks(2, scenario)
