"""A tensor has one name under any wrapper, and ties come from identity."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.zoo import assert_same


def test_wrappers_at_any_depth_give_one_name_and_a_real_child_called_module_keeps_its_own(cpu_ranks):
    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed)
            return nn.ModuleDict({"module": nn.Linear(2, 3), "deep": nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))})

        def compiled(module):
            return torch.compile(module, backend="eager")

        def stacked(model):
            model["deep"][0] = checkpoint_wrapper(compiled(model["deep"][0]))
            model["deep"] = compiled(checkpoint_wrapper(model["deep"]))
            return compiled(DistributedDataParallel(model))

        def inverted(model):
            model["module"] = DistributedDataParallel(checkpoint_wrapper(model["module"]))
            return checkpoint_wrapper(DistributedDataParallel(compiled(model)))

        for wrap_saved, wrap_restored in [(stacked, inverted), (inverted, stacked)]:
            path = rank.save({"model": wrap_saved(make(0))})
            assert_same(load(path)["model"], make(0).state_dict())
            target = wrap_restored(make(1))
            rank.restore({"model": target}, path)
            assert [p.tolist() for p in target.parameters()] == [p.tolist() for p in make(0).parameters()]

    cpu_ranks(2, scenario)


def test_each_name_that_only_a_tie_restores_is_noted(cpu_ranks):
    def scenario(rank):
        saved, tied = nn.Linear(2, 2), nn.Linear(2, 2)
        tied.second = tied.third = tied.weight
        restored = rank.restore({"model": tied}, rank.save({"model": saved}))
        assert torch.equal(tied.third, saved.weight)
        assert restored.notes == ["not in the checkpoint, and restored through its tie: model.second, model.third"]

    cpu_ranks(1, scenario)


def test_ties_come_from_identity(cpu_ranks):
    def scenario(rank):
        def make(seed, tied):
            torch.manual_seed(seed)
            model = zoo.Net()
            if not tied:
                model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
            return model

        tied, untied = make(0, True), make(1, False)
        job = zoo.Job(tied, zoo.adamw(tied.parameters()), rank.device)
        job.train(1)
        path = rank.save(job.state)
        assert len(load(path)["optimizer"]["state"]) == len(list(tied.parameters()))
        restored = rank.restore({"model": untied}, path, only=["model"])
        assert torch.equal(untied.head.weight, tied.embed.weight)
        assert restored.notes == ["saved as a tied tensor, and restored as a separate copy: model.head.weight"]

        assert "saved as equal copies" in rank.restore({"model": tied}, rank.save({"model": untied})).notes[0]
        untied.head.weight.data[3, 3] += 1
        with pytest.raises(CheckpointError, match=r"tied here, but saved as different tensors: model.embed.weight = "):
            rank.restore({"model": tied}, rank.save({"model": untied}))

    cpu_ranks(1, scenario)
