"""What a module does in its own code for saving and loading counts, as it does with torch."""

import copy

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Parts, load
from tests.support import zoo
from tests.support.local import Checkpointer, saved_at
from tests.support.offline import restore
from tests.support.resuming import assert_resumes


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
