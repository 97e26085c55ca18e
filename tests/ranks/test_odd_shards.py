"""Odd shapes, strides and placements reshard, or are refused by name."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.zoo import assert_same, build


class Odd(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.six, self.one = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(1))
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.randn(0, 3))
        self.kernel, self.turned = nn.Parameter(torch.randn(5, 3, 2, 2)), nn.Parameter(torch.randn(4, 5))
        self.register_buffer("strided", torch.randn(4, 6)[:, ::2])
        if layout != "fsdp2":  # which takes only contiguous parameters
            self.kernel.data = self.kernel.data.contiguous(memory_format=torch.channels_last)
            self.turned.data = self.turned.data.t().contiguous().t()

    def forward(self):
        parameters = (self.six, self.one, self.scalar, self.empty, self.kernel, self.turned)
        return sum(parameter.sin().sum() for parameter in parameters)


def odd(rank, layout, seed):
    torch.manual_seed(seed)
    model = Odd(layout).to(rank.device)
    reference = zoo.whole(model)
    # Neither FSDP shards a 0-d parameter.
    if layout == "fsdp2":
        fully_shard(model, mesh=rank.mesh(rank.size), ignored_params={model.scalar})
    elif layout != "plain":
        options = {"device_id": rank.device, "ignored_states": [model.scalar, model.empty]}
        model = zoo.FSDP1(model, use_orig_params="orig" in layout, **options)
    return model, reference


def test_odd_shapes_and_strides_restore_between_all_layouts(ranks):
    layouts = [(4, "fsdp2"), (2, "fsdp2"), (4, "fsdp1"), (3, "fsdp1-orig"), (1, "plain")]

    def save(rank, layout):
        model, reference = odd(rank, layout, 0)
        return rank.save({"model": model}), reference

    def restore(rank, layout, sources):
        for path, reference in sources:
            model, _ = odd(rank, layout, 1)
            rank.restore({"model": model}, path)
            assert_same(zoo.whole(model), reference)

    sources = [ranks(size, save, layout)[0] for size, layout in layouts]
    for size, layout in layouts:
        ranks(size, restore, layout, sources)


def test_moments_of_channels_last_parameters_leave_fsdp1_in_order(ranks):
    def scenario(rank):
        wholes = []
        for layout in ("plain", "fsdp1"):
            model, _ = odd(rank, layout, 0)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
            model().backward()
            optimizer.step()
            wholes.append(zoo.whole(model, optimizer))
        path = rank.save({"model": model, "optimizer": optimizer})
        model, _ = odd(rank, "plain", 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
        rank.restore({"model": model, "optimizer": optimizer}, path)
        for name in ("kernel", "turned", "six"):
            torch.testing.assert_close(
                zoo.whole(model, optimizer)[f"{name}/momentum_buffer"], wholes[0][f"{name}/momentum_buffer"]
            )

    ranks(2, scenario)


def test_dtensors_reshard_across_dimensions(ranks):
    whole = torch.arange(5 * 7 * 3.0).view(5, 7, 3)
    placements = [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(2)), (Shard(2), Shard(0))]

    def scenario(rank):
        mesh = rank.mesh(2, 2, names=("dp", "tp"))
        for saved in placements:
            path = rank.save({"tensor": distribute_tensor(whole, mesh, saved)})
            for restored in placements:
                target = distribute_tensor(torch.zeros_like(whole), mesh, restored)
                rank.restore({"tensor": target}, path)
                assert torch.equal(target.to_local(), distribute_tensor(whole, mesh, restored).to_local())

    ranks(4, scenario)


def test_what_has_no_plain_pieces_is_refused_by_name(cpu_ranks):
    def scenario(rank):
        refused = {
            r"sum has the placement Partial": {"sum": DTensor.from_local(torch.ones(2), rank.mesh(2), [Partial()])},
            r"rows is a sparse": {"rows": torch.eye(2).to_sparse()},
            r"model.weight belongs to a lazy module": {"model": nn.LazyLinear(2)},
            r"head is sharded by an FSDP1 unit that is not part of": {"head": build(rank, "fsdp1").model.head},
            r"head.weight is sharded by an FSDP1 unit": {"head": build(rank, "fsdp1-orig").model.head},
            r"parameter 0 of group 0 of state\['optimizer'\].* belongs to nothing": {
                "optimizer": build(rank, "ddp").optimizer
            },
        }
        for message, state in refused.items():
            with pytest.raises(CheckpointError, match=message):
                rank.save(state)
        assert load(rank.save({"after": 1})) == {"after": 1}

    cpu_ranks(2, scenario)
