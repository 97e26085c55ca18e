"""State whose tensors share memory, and modules with code of their own for saving and loading."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

from ckpt_service import CheckpointError, PerRank, load
from tests.support.zoo import assert_same


def test_tensors_that_share_memory_here_each_get_their_own_saved_value(cpu_ranks):
    def scenario(rank):
        def values(state):
            return [state["best"].item(), state["last"].item(), state["own"].value.item(), state["before"].item()]

        model, other, shared = nn.Linear(1, 1), nn.Linear(1, 1), torch.tensor(0.0)
        numbers = {"best": torch.tensor(1.0), "last": torch.tensor(2.0), "own": PerRank(torch.tensor(3.0))}
        path = rank.save({"model": model, "before": torch.full((1, 1), 4.0), **numbers})
        aliases = {"best": shared, "last": shared, "own": PerRank(shared), "before": other.weight.detach()}
        rank.restore({"model": other, **aliases}, path)
        assert values(rank.state) == [1, 2, 3, 4]
        assert_same(other.state_dict(), model.state_dict())

    cpu_ranks(1, scenario)


def test_optimizer_state_and_rates_that_were_one_tensor_come_apart(cpu_ranks):
    def scenario(rank):
        def make():
            model, shared = nn.Linear(2, 2), torch.zeros(2)
            optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], lr=torch.tensor(1.0))
            optimizer.state[model.bias].update(now=shared, before=shared)
            return {"model": model, "optimizer": optimizer}, optimizer.state[model.bias], optimizer.param_groups

        (saved, state, groups), (restored, _, restored_groups) = make(), make()
        rank.save(saved)
        state["now"], groups[0]["lr"] = torch.ones(2), torch.tensor(0.5)
        rank.restore(restored, rank.save(saved))
        assert_same(
            restored["optimizer"].state[restored["model"].bias], {"now": torch.ones(2), "before": torch.zeros(2)}
        )
        assert [group["lr"].item() for group in restored_groups] == [0.5, 1]

    cpu_ranks(1, scenario)


def test_differences_in_the_high_bits_alone_are_found(ranks):
    def scenario(rank):
        noise = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
        for tensor in (noise * (1 - 2 * rank.number), torch.full((1024, 512), float(rank.number))):
            with pytest.raises(CheckpointError, match="differs between ranks: tensor"):
                rank.save({"tensor": tensor.to(rank.device)})

    ranks(2, scenario)


class Terse(nn.Linear):
    def state_dict(self):
        return {"w": self.weight.detach(), "b": self.bias.detach()}

    def load_state_dict(self, state):
        super().load_state_dict({"weight": state["w"], "bias": state["b"]})
        self.was_loaded = True


def test_modules_with_code_of_their_own(cpu_ranks):
    def scenario(rank):
        def make():
            cached = nn.Linear(2, 2)
            cached.register_load_state_dict_post_hook(lambda module, _: setattr(module, "sum", module.bias.sum()))
            script = getattr(torch.jit, "script", lambda module: module)  # later releases have dropped it
            return nn.Sequential(cached, script(nn.Linear(2, 3)), PerChannelMinMaxObserver(ch_axis=1))

        saved, restored, terse, other = make(), make(), Terse(2, 2), Terse(2, 2)
        saved(torch.randn(4, 2))
        path = rank.save({"model": saved, "terse": terse})
        rank.restore({"model": restored, "terse": other}, path)
        assert_same(restored.state_dict(), saved.state_dict())
        assert_same(other.state_dict(), terse.state_dict())
        assert restored[0].sum == saved[0].bias.sum()
        assert other.was_loaded
        assert list(load(path)["terse"]) == ["weight", "bias"]

    cpu_ranks(1, scenario)
