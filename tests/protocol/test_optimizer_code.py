"""What an optimizer does in its own code for saving and loading counts, as it does with torch."""

from collections import deque

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, PerRank, Schedule, list_checkpoints, load
from tests.support import resuming, zoo
from tests.support.local import Checkpointer, saved_at
from tests.support.offline import restore
from tests.support.resuming import assert_resumes, mlp


class Warming(torch.optim.SGD):
    """Its counter travels inside the saved groups, and its clip through the hooks."""

    def __init__(self, parameters):
        super().__init__(parameters, momentum=0.5)
        self.count, self.clip = 0, torch.ones(1)
        self.register_state_dict_post_hook(lambda own, saved: saved.update(clip={"limit": own.clip}))
        self.register_load_state_dict_pre_hook(lambda own, saved: setattr(own, "clip", saved["clip"]["limit"]))

    def step(self):
        self.count, self.clip = self.count + 1, self.clip * 0.5
        self.param_groups[0]["lr"] = 0.1 * self.count
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.clip.item())
        super().step()

    def state_dict(self):
        (saved := super().state_dict())["param_groups"][0]["count"] = self.count
        return saved

    def load_state_dict(self, saved):
        self.count = saved["param_groups"][0]["count"]
        super().load_state_dict(saved)


class Wrapping(torch.optim.Optimizer):
    """Its state dict knows nothing of the optimizer inside, so torch would lose that."""

    def __init__(self, parameters, masters=False):
        super().__init__(parameters, {})
        own = self.param_groups[0]["params"]
        self.inner = [torch.optim.Adam([item.detach().clone() if masters else item for item in own], lr=0.1)]

    def step(self):
        self.inner[0].step()


class Holding(torch.optim.Optimizer):
    """It is an Optimizer in name only."""

    def __init__(self, parameters):
        first, *others = parameters
        self.parts = {"first": torch.optim.Adam([first]), "others": torch.optim.SGD(others, momentum=0.9)}
        self.param_groups = [part.param_groups[0] for part in self.parts.values()]

    def zero_grad(self):
        for part in self.parts.values():
            part.zero_grad()

    def step(self):
        for part in self.parts.values():
            part.step()

    def state_dict(self):
        return [part.state_dict() for part in self.parts.values()]

    def load_state_dict(self, saved):
        for part, own in zip(self.parts.values(), saved, strict=True):
            part.load_state_dict(own)


class Sharing(torch.optim.Optimizer):
    """It has the very state and groups of the optimizer inside, and sets its rate through them."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters)
        super().__init__(self.inner.param_groups, {})
        self.state, self.param_groups = self.inner.state, self.inner.param_groups
        self.register_load_state_dict_post_hook(lambda _: None)

    def step(self):
        self.param_groups[0]["lr"] *= 2
        self.inner.step()


class Decaying(torch.optim.Optimizer):
    """The optimizer inside has no tensors, but a rate that changes."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups[0]["params"], lr=0.1)
        self.register_state_dict_pre_hook(lambda _: None)

    def step(self):
        self.inner.param_groups[0]["lr"] /= 2
        self.inner.step()


def lookahead(library):
    def make(parameters):
        wrap = resuming.timm_optim().Lookahead if library == "timm" else __import__(library).Lookahead
        return wrap(torch.optim.AdamW(parameters, lr=0.01), k=2)

    return make


def low_bit(library):
    return lambda parameters: __import__(f"{library}.optim").optim.AdamW8bit(parameters, lr=0.01)


OPTIMIZERS = {
    "hooks and overrides": Warming,
    "an inner one that is left out": Wrapping,
    "a holder of several": Holding,
    "shared state": Sharing,
    "an inner one with no tensors": Decaying,
    "timm's Lookahead": lookahead("timm"),
    "a state dict of another form": lookahead("pytorch_optimizer"),
    "torchao": low_bit("torchao"),
    "bitsandbytes": low_bit("bitsandbytes"),
}


@pytest.mark.sweep(
    "hooks and overrides-listed",
    "an inner one that is left out-listed",
    "a holder of several-listed",
    "shared state-listed",
    "a state dict of another form-listed",
    "torchao-listed",
    "an inner one that is left out-PerRank",
    "timm's Lookahead-PerRank",
)
@pytest.mark.parametrize("mark", [lambda optimizer: optimizer, PerRank], ids=["listed", "PerRank"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_code_of_its_own_resumes_exactly(tmp_path, name, mark):
    def build():
        optimizer = OPTIMIZERS[name]((model := mlp(64)).parameters())
        return {"model": model, "optimizer": mark(optimizer)}, optimizer

    with torch.compiler.set_stance("force_eager"):
        assert assert_resumes(tmp_path, build) == []


def test_its_whole_state_dict_comes_from_load_and_from_torch_save_and_needs_code_that_takes_it(tmp_path):
    def build(make=Warming):
        return {"model": (model := mlp()), "optimizer": make(model.parameters())}

    saved = build()
    resuming.train(saved, saved["optimizer"], range(3))
    path, theirs, restored, loaded = saved_at(tmp_path / "run", saved), tmp_path / "theirs.pt", build(), build()
    torch.save({key: item.state_dict() for key, item in saved.items()}, theirs)
    restore(restored, theirs)
    loaded["optimizer"].load_state_dict(load(path)["optimizer"])
    assert [(state["optimizer"].count, state["optimizer"].clip.item()) for state in (restored, loaded)] == [
        (3, 0.125)
    ] * 2
    with pytest.raises(CheckpointError, match="no code of the optimizer here loads: optimizer"):
        restore(build(type("Warming", (torch.optim.SGD,), {})), path)


def test_an_inner_optimizer_that_is_out_of_reach_is_refused(tmp_path):
    optimizer = Wrapping((model := mlp()).parameters(), masters=True)
    for master in optimizer.inner[0].param_groups[0]["params"]:
        master.grad = torch.ones_like(master)
    for parameter in model.parameters():  # of the shapes of the inner one's state
        optimizer.state[parameter] |= {"step": torch.tensor(1.0), "a": parameter.detach(), "b": parameter.detach()}
    optimizer.step()
    with pytest.raises(CheckpointError, match=r"state\['optimizer'\]: .* attribute 'inner\[0\]' is out of reach"):
        saved_at(tmp_path, {"model": model, "optimizer": optimizer})


def test_an_optimizer_that_only_a_wrappers_step_knows_of_is_refused_unless_it_is_listed(tmp_path):
    class Hiding(torch.optim.Optimizer):
        def step(self):
            inner.step()

    inner = torch.optim.Adam((model := mlp()).parameters())
    with Checkpointer(tmp_path, state := {"model": model, "optimizer": Hiding(model.parameters(), {})}) as ckpt:
        resuming.train(state, state["optimizer"], [1])
        with pytest.raises(
            CheckpointError, match=r"state\['optimizer'\]: its step\(\) calls that of a Adam .* out of reach"
        ):
            ckpt.step(1)
        state["inner"] = inner
        assert len(load(ckpt.save(1).wait().path)["inner"]["state"]) == 6


def test_state_keeps_its_dtype_its_strings_and_its_strides_through_load_state_dict(tmp_path):
    def build():
        return {"model": (model := nn.Linear(3, 4).bfloat16()), "optimizer": Warming(model.parameters())}

    def columns(*shape):
        return torch.rand(shape[::-1]).t()

    saved, restored = build(), build()
    fields = {"moment": columns(4, 3), "basis": columns(5, 2), "mode": "slow", "factors": deque([columns(2, 3)], 2)}
    saved["optimizer"].state[saved["model"].weight] |= fields
    restore(restored, saved_at(tmp_path, saved))
    found = restored["optimizer"].state[restored["model"].weight]
    zoo.assert_same(found | {"factors": found["factors"][0]}, fields | {"factors": fields["factors"][0]})
    assert found["factors"].maxlen == 2
    assert [item.stride() for item in (found["moment"], found["basis"], *found["factors"])] == [(1, 4), (1, 5), (1, 2)]


@pytest.mark.parametrize("frozen_first", [False, True])
def test_a_listed_parameter_may_be_frozen_or_thawed_between_save_and_restore(tmp_path, frozen_first):
    def build(is_frozen):
        (model := mlp())[0].requires_grad_(not is_frozen)
        return zoo.Job(model, zoo.adamw(model.parameters()), "cpu")

    saved, restored = build(frozen_first), build(not frozen_first)
    resuming.train(saved.state, saved.optimizer, range(2))
    assert "frozen" in restore(restored.state, saved_at(tmp_path, saved.state))
    zoo.assert_same(restored.whole(), saved.whole())


@pytest.mark.sweep("torch_ema", "sharpness-aware")
@pytest.mark.parametrize("name", ["torch_ema", "schedule-free", "sharpness-aware", "clamping"])
def test_loops_that_write_to_their_weights_outside_the_step_save_what_they_held_at_it(tmp_path, name):
    import pytorch_optimizer
    import schedulefree
    import torch_ema

    model, truths = mlp(1500), {}
    optimizer = {
        "schedule-free": lambda: schedulefree.AdamWScheduleFree(model.parameters()),
        "sharpness-aware": lambda: pytorch_optimizer.SAM(model.parameters(), torch.optim.AdamW),
    }.get(name, lambda: torch.optim.AdamW(model.parameters()))()
    ema = torch_ema.ExponentialMovingAverage(model.parameters(), 0.9)

    def backward():
        model(torch.ones(1500)).sum().backward()

    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}, schedule=Schedule(every_steps=2)) as ckpt:
        for step in range(1, 8):
            optimizer.zero_grad()
            if name == "schedule-free":
                optimizer.train()
            backward()
            optimizer.step(backward if name == "sharpness-aware" else None)
            truths[step] = zoo.whole(model)
            ckpt.step(step)
            if name == "torch_ema":
                with ema.average_parameters():
                    backward()
            elif name == "schedule-free":
                optimizer.eval()
            elif name == "clamping":
                model[2].weight.data.clamp_(-0.01, 0.01)
            ckpt._rank.saver.settle()
    assert len(list_checkpoints(tmp_path)) == 3
    for info in list_checkpoints(tmp_path):
        zoo.assert_same(load(info.path)["model"], truths[info.step])
