"""DCP's functions on several ranks."""

import itertools
import signal

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as stock
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import ckpt_service
from ckpt_service import CheckpointError
from ckpt_service.integrations import dcp, plugin
from tests.support import frameworks, local
from tests.support.frameworks.dcp import EXACT, close_services

pytestmark = pytest.mark.usefixtures("cold")


def trained(rank, steps):
    torch.manual_seed(steps)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).to(rank.device)
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=rank.mesh(rank.size)).parameters())
    for _ in range(steps):
        model(torch.rand(2, 5, device=rank.device)).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def on_ranks(rank, path, saves):
    """Each rank has a stage of its own, a count of its own under one name, and a shard of the rest."""
    plugin.default_transport = local._transport
    model, optimizer = trained(rank, 2 * saves)
    weights, moments = get_state_dict(model, optimizer)
    table = torch.arange(30.0, device=rank.device).view(5, 6) * saves
    table = distribute_tensor(table, rank.mesh(rank.size), [Shard(1) if saves else Replicate()])
    stages = {str(at): torch.full([2], at + 1.0) * saves for at in ([rank.number] if saves else [1 - rank.number % 2])}
    state = {"model": weights, "optim": moments, "table": table, "stages": stages, "own": rank.number + 10 * saves}
    if saves:
        dcp.async_save(state, checkpoint_id=f"{path}-other")
        dcp.save(state, checkpoint_id=path)
        with pytest.raises(CheckpointError, match="out of step"):
            dcp.save(state, checkpoint_id=f"{path}-{rank.number}")
        dcp.save({"own": rank.number}, checkpoint_id=f"{path}-{rank.number}", no_dist=True)
        close_services()
    else:
        with pytest.raises(CheckpointError, match=r"Missing key.*: odd"):
            dcp.load(state | ({"odd": 1} if rank.number == rank.size - 1 else {}), checkpoint_id=path)
        assert not table.to_local().any()
        dcp.load(state, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    shared = [table, *model.parameters(), *(optimizer.state[one]["exp_avg"] for one in model.parameters())]
    return [tensor.full_tensor() for tensor in shared], stages, state["own"]


@pytest.mark.sweep("cpu-3")
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_hold_different_things_load_them_on_any_layout(ranks, tmp_path, size):
    (whole, *_), _ = ranks(2, on_ranks, tmp_path / "run", True)
    for number, (tensors, stages, own) in enumerate(ranks(size, on_ranks, tmp_path / "run", False)):
        assert_close(tensors, whole, **EXACT)
        assert_close(stages, {str(1 - number % 2): torch.full([2], 2.0 - number % 2)}, **EXACT)
        assert own == 10 + number * (size == 2)
    assert_close(
        ckpt_service.load(tmp_path / "run")["stages"], {"0": torch.ones(2), "1": torch.full([2], 2.0)}, **EXACT
    )
    assert ckpt_service.load(tmp_path / "run-1") == {"own": 1}


def test_tensors_that_list_their_own_shards_and_meshes_of_two_dimensions_reshard(cpu_ranks, tmp_path):
    def scenario(rank):
        plugin.default_transport, whole, mesh = local._transport, torch.arange(20.0).view(5, 4), rank.mesh(2, 2)
        layouts = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
        saved = {str(at): distribute_tensor(whole, mesh, one) for at, one in enumerate(layouts)}
        dcp.save(saved | {"rows": Rows(whole, rank.number, [0, 3, 3, 4, 5])}, checkpoint_id=tmp_path)
        close_services()
        for layout in layouts:
            state = {name: distribute_tensor(whole * 0, mesh, layout) for name in saved}
            dcp.load(state | {"rows": (own := Rows(whole * 0, rank.number, [0, 1, 2, 5, 5]))}, checkpoint_id=tmp_path)
            assert all(torch.equal(tensor.full_tensor(), whole) for tensor in state.values())
            assert torch.equal(own.local, whole[own.start : own.start + len(own.local)])

    cpu_ranks(4, scenario)


class Rows(torch.Tensor):
    """A rank's rows of a tensor, by DCP's protocol."""

    def __new__(cls, whole, rank, edges):
        rows = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=whole.dtype)
        rows.start, rows.local = edges[rank], whole[edges[rank] : edges[rank + 1]].clone()
        return rows

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError

    def __create_chunk_list__(self):
        return [stock.ChunkStorageMetadata(torch.Size([self.start, 0]), self.local.shape)]

    def __create_write_items__(self, name, _):
        data = TensorWriteData(self.__create_chunk_list__()[0], TensorProperties(self.dtype), self.shape)
        return [stock.WriteItem(MetadataIndex(name, data.chunk.offsets), WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, _):
        return self.local


@pytest.mark.slow
def test_two_ranks_that_are_killed_resume_with_the_losses_of_stock_dcp_and_then_on_one(tmp_path):
    unbroken = frameworks.launched("dcp_job", tmp_path / "stock", 2, stock=True)
    frameworks.launched("dcp_job", tmp_path, 2, status=-signal.SIGKILL, kill_after=3)
    second = frameworks.launched("dcp_job", tmp_path, 2, status=-signal.SIGKILL, kill_after=7, seed=7)
    assert second == [[batch for batch in batches if 2 < batch[0] <= 7] for batches in unbroken]
    (last,) = frameworks.launched("dcp_job", tmp_path, 1, seed=7)
    assert [batch[0] for batch in last] == [7, 7, 8, 8, 9, 9]
