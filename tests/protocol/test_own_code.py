"""What optimizers and modules do in their own code for saving and loading counts, as it does with torch."""

import copy
from collections import deque

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Parts, PerRank, Schedule, list_checkpoints, load
from tests.support import resuming, zoo
from tests.support.local import Checkpointer
from tests.support.offline import restore
from tests.support.resuming import assert_resumes, mlp


def saved_at(url, state):
    with Checkpointer(url, state) as ckpt:
        return ckpt.save(1).wait().path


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


def test_quantization_aware_training_resumes_though_its_scales_change_shape(tmp_path):
    from torch.ao import quantization

    def build():
        model = nn.Sequential(quantization.QuantStub(), mlp(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        optimizer = torch.optim.AdamW((model := quantization.prepare_qat(model)).parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer}, optimizer

    assert_resumes(tmp_path, build)


def test_four_bit_weights_get_their_own_scales_back(tmp_path):
    from bitsandbytes.nn import Linear4bit

    def build(kind="nf4"):
        model = nn.Sequential(
            Linear4bit(64, 64, quant_type=kind, compress_statistics=False).to("cpu"), nn.Linear(64, 2)
        )
        return {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model[1].parameters()))}, optimizer

    assert assert_resumes(tmp_path, build, width=64) == []
    with pytest.raises(CheckpointError, match=r"missing from the checkpoint: model.0.weight.quant_state.\w+fp4"):
        restore(build("fp4")[0], list_checkpoints(tmp_path)[0].path)


def test_weights_of_a_subclass_that_flattens_are_restored_in_place(tmp_path):
    from torchao import quantization

    def build(seed, config):
        torch.manual_seed(seed)
        quantization.quantize_(model := mlp(32), config)
        return model

    saved, restored = (build(seed, quantization.Int8WeightOnlyConfig()) for seed in (0, 1))
    weight, path, ones = restored[0].weight, saved_at(tmp_path, {"model": saved}), torch.ones(1, 32)
    restore({"model": restored}, path)
    assert restored[0].weight is weight and torch.equal(restored(ones), saved(ones))
    (loaded := build(2, quantization.Int8WeightOnlyConfig())).load_state_dict(load(path)["model"])
    assert torch.equal(loaded(ones), saved(ones))
    with pytest.raises(CheckpointError, match=r"saved in another form .*: model.0.weight"):
        restore({"model": build(1, quantization.Int8DynamicActivationInt8WeightConfig())}, path)


class Queue(nn.Linear):
    """Its buffer appears at the first pass, and grows."""

    def __init__(self):
        super().__init__(8, 2)
        self.register_buffer("seen", None)

    def forward(self, rows):
        self.seen = rows if self.seen is None else torch.cat([self.seen, rows])
        return super().forward(rows + self.seen.mean(0))

    def _load_from_state_dict(self, saved, prefix, *more):
        self.seen = torch.empty_like(saved[f"{prefix}seen"])
        super()._load_from_state_dict(saved, prefix, *more)


def hooked_around_compiled():
    (model := nn.Sequential(torch.compile(Queue(), backend="eager"))).register_load_state_dict_pre_hook(lambda *_: None)
    return model


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())


@pytest.mark.parametrize("make", [Queue, hooked_around_compiled, lazy])
def test_tensors_that_only_loading_gives_a_shape_resume_exactly(tmp_path, make):
    def build():
        optimizer = torch.optim.AdamW((model := make()).parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer}, optimizer

    with torch.compiler.set_stance("force_eager"):
        assert assert_resumes(tmp_path, build, width=8) == []


def test_a_lazy_module_stays_lazy_if_the_restore_is_refused(tmp_path):
    (saved := lazy())(torch.ones(2, 8))
    with pytest.raises(CheckpointError, match="missing from the checkpoint"):
        restore({"model": (model := lazy()), "more": 1}, saved_at(tmp_path, {"model": saved}))
    assert model[0].has_uninitialized_params() and model(torch.rand(2, 5)).shape == (2, 4)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 8)
        self.register_load_state_dict_pre_hook(self.convert)

    def convert(self, _, saved, prefix, *_more):
        for name in [name for name in saved if name.startswith(f"{prefix}old.")]:
            saved[name.replace("old.", "dense.")] = saved.pop(name)


def test_a_hook_converts_old_names_and_the_optimizers_state_follows(tmp_path):
    def job(inner):
        model = nn.Sequential(nn.Linear(2, 2), inner)
        return zoo.Job(model, zoo.adamw(model.parameters()), "cpu")

    saved, restored = job(nn.ModuleDict({"old": nn.Linear(8, 8)})), job(Renamed())
    for parameter in saved.model.parameters():
        parameter.grad = torch.rand_like(parameter)
    saved.optimizer.step()
    assert "1.dense.weight (saved as 1.old.weight)" in restore(restored.state, saved_at(tmp_path / "old", saved.state))
    zoo.assert_same(restored.whole(), {name.replace("old", "dense"): item for name, item in saved.whole().items()})
    other, before = job(nn.ModuleDict({"other": nn.Linear(8, 8)})), restored.whole()
    with pytest.raises(CheckpointError, match=r"missing from the checkpoint: model.1.dense.weight"):
        restore({"model": restored.model}, saved_at(tmp_path / "other", {"model": other.model}))
    zoo.assert_same(restored.whole(), before)


class Halved(nn.Linear):
    """Its state dict has its weight transposed and rounded, and loading fills a cache."""

    def _save_to_state_dict(self, saved, prefix, keep_vars):
        super()._save_to_state_dict(saved, prefix, keep_vars)
        saved[f"{prefix}weight"] = self.weight.detach().t().half()

    def _load_from_state_dict(self, saved, prefix, *more):
        saved[f"{prefix}weight"], self.total = saved[f"{prefix}weight"].t(), saved[f"{prefix}bias"].sum()
        super()._load_from_state_dict(saved, prefix, *more)


def test_load_code_sees_the_saved_values_and_undoes_only_what_its_own_state_dict_did(tmp_path):
    saved, ours, theirs = (nn.Sequential(Halved(3, 3)) for _ in range(3))
    restore({"model": ours}, saved_at(tmp_path / "run", {"model": saved}))
    torch.save(saved.state_dict(), tmp_path / "theirs.pt")
    restore({"model": theirs}, tmp_path / "theirs.pt")
    assert torch.equal(ours[0].weight, saved[0].weight) and torch.equal(
        theirs[0].weight, saved[0].weight.half().float()
    )
    assert ours[0].total == theirs[0].total == saved[0].bias.sum()


@pytest.mark.parametrize("where", ["_load_from_state_dict", "set_extra_state", "a hook after"])
def test_load_code_that_raises_is_named_and_leaves_the_weights_as_they_were(tmp_path, where):
    def build():
        fields = {"get_extra_state": lambda _: 1, "set_extra_state": lambda *_: None, where: lambda *_: 1 / 0}
        layer = type("Layer", (nn.Linear,), fields)(2, 2)
        if where == "a hook after":
            layer.register_load_state_dict_post_hook(lambda *_: 1 / 0)
        return nn.Sequential(nn.Linear(2, 2), layer, nn.Linear(2, 2))

    before = zoo.whole(model := build())
    with Checkpointer(tmp_path, state := {"model": build()}) as ckpt:
        ckpt.save(1).wait()
        state["model"] = model
        with pytest.raises(CheckpointError, match=r"ZeroDivisionError.* loading model\.1\)") as caught:
            ckpt.restore()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    zoo.assert_same(zoo.whole(model), before)


class Resetting(nn.BatchNorm1d):
    def _load_from_state_dict(self, *arguments):
        self.reset_running_stats()
        super()._load_from_state_dict(*arguments)


class Importing(nn.Linear):
    """Its override is for other people's weights, and torch does not call it from a parent."""

    def load_state_dict(self, saved):
        super().load_state_dict(saved | {"weight": saved["weight"].t()})


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, saved, prefix, metadata, *more):
        if metadata["version"] < 2:
            saved[f"{prefix}bias"] = -saved[f"{prefix}bias"]
        super()._load_from_state_dict(saved, prefix, metadata, *more)


def test_load_code_has_the_effect_that_it_has_with_torch(tmp_path):
    def build(last):
        model = nn.Sequential(
            nn.Linear(3, 3), nn.Sequential(Resetting(3), Importing(3, 3), nn.Linear(3, 3), last(3, 3))
        )
        model[1][0].register_buffer("cache", torch.zeros(3), persistent=False)
        model[1][0].register_load_state_dict_post_hook(
            lambda own, _: setattr(own, "cache", model[0].bias.detach().clone())
        )
        model[1][2].register_load_state_dict_pre_hook(
            lambda _, saved, *__: saved.update({"1.2.bias": saved["1.2.bias"] + 1})
        )
        return model

    saved, ours, theirs = build(nn.Linear), build(Versioned), build(Versioned)
    saved(torch.rand(5, 3))
    assert restore({"model": ours}, saved_at(tmp_path, {"model": saved})) == ""
    theirs.load_state_dict(saved.state_dict())
    zoo.assert_same(zoo.whole(ours), zoo.whole(theirs))


def test_an_override_that_returns_nothing_is_still_strict(tmp_path):
    class Quiet(nn.ModuleDict):
        def load_state_dict(self, saved, strict=True):
            super().load_state_dict(saved, strict)

    def build(names):
        return {"model": Quiet({name: nn.Linear(2, 2) for name in names})}

    path = saved_at(tmp_path, build("ab"))
    for names, message in {"abc": "missing from the checkpoint: model.c", "a": "not in the model: model.b"}.items():
        with pytest.raises(CheckpointError, match=message):
            restore(build(names), path)


def test_a_part_with_load_code_is_not_given_the_entries_of_another(tmp_path):
    def build(number):
        fields = {"get_extra_state": lambda own: own.n, "set_extra_state": lambda own, n: setattr(own, "n", n)}
        stages = [nn.ModuleDict({name: type("Layer", (nn.Linear,), fields | {"n": number})(2, 2)}) for name in "ab"]
        for stage in stages:
            stage.register_load_state_dict_pre_hook(lambda *_: None)
        return {"model": Parts(*stages)}, stages

    restored, stages = build(0)
    restore(restored, saved_at(tmp_path, build(7)[0]))
    assert (stages[0].a.n, stages[1].b.n) == (7, 7)


def test_an_entry_that_no_code_loads_must_be_as_it_was(tmp_path):
    def build(version):
        (model := nn.Linear(2, 2)).register_state_dict_post_hook(lambda _, saved, *__: saved.update(version=version))
        return {"model": model}

    path = saved_at(tmp_path, saved := build(1))
    restore(restored := build(1), path)
    zoo.assert_same(zoo.whole(restored["model"]), zoo.whole(saved["model"]))
    with pytest.raises(CheckpointError, match=r"no code of the module loads it: model\.version"):
        restore(build(2), path)


def test_parts_of_one_rank_have_renames_of_their_own_and_must_agree_on_a_name_that_they_share(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        stages = [nn.ModuleDict({"layer": nn.Linear(2, 2)}) for _ in range(2)]
        for stage in stages:
            stage.register_buffer("table", torch.full((3,), seed))
        parts = (Parts(stage, rename={"layer": f"layers.{at}"}) for at, stage in enumerate(stages))
        return {"model": Parts(*parts, rename=lambda name: f"net.{name}")}, nn.ModuleList(stages)

    (saved, stages), (restored, others) = build(0), build(1)
    restore(restored, path := saved_at(tmp_path / "run", saved))
    zoo.assert_same(zoo.whole(others), zoo.whole(stages))
    assert list(load(path)["model"])[:2] == ["net.table", "net.layers.0.weight"]
    stages[1].table += 1
    with pytest.raises(CheckpointError, match=r"model.net.table \(two parts of rank 0\)"):
        saved_at(tmp_path / "other", saved)
    optimizers = [torch.optim.SGD(stages.parameters()), torch.optim.Adam(stages[0].parameters())]
    for message, make in {
        "several of its parts train model.0.layer.bias": lambda: {"model": stages, "optimizer": Parts(*optimizers)},
        "gives two tensors .* the name x": lambda: {"model": Parts(copy.copy(stages), rename=lambda _: "x")},
        r"as in Parts\(\*stages\), and was given list": lambda: Parts(list(stages)),
        "was given ModuleList, SGD": lambda: Parts(stages, optimizers[0]),
        "rename must be a function": lambda: Parts(stages, rename="layers"),
    }.items():
        with pytest.raises(CheckpointError, match=message):
            saved_at(tmp_path / "refused", make())
