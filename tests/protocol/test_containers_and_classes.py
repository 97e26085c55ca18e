"""Lists and dicts of live objects, and instances of the program's own classes."""

import dataclasses
import enum
import sys
from argparse import Namespace
from typing import NamedTuple

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, PerRank, Schedule, Source, list_checkpoints, load
from ckpt_service.state.values import codec
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.offline import restore


def saved_at(url, state):
    with Checkpointer(url, state) as ckpt:
        return ckpt.save(1).wait().path


def adversaries(seed):
    torch.manual_seed(seed)
    nets = {"maker": nn.Linear(2, 2), "judges": (nn.Linear(2, 1), seed), "wins": [seed]}
    optimizers = [torch.optim.Adam(net.parameters()) for net in (nets["maker"], nets["judges"][0])]
    for _ in range(3 - seed):
        nets["judges"][0](nets["maker"](torch.ones(2))).backward()
        for optimizer in optimizers:
            optimizer.step()
    return {"nets": nets, "optimizers": optimizers, "more": {0: [torch.Generator().manual_seed(seed), PerRank(seed)]}}


def test_lists_and_dicts_of_live_objects_are_restored_in_place_and_load_as_they_nest(tmp_path):
    def contents(state):
        nets, (generator, own) = state["nets"], state["more"][0]
        found = zoo.whole(nets["maker"], state["optimizers"][0]) | {"judge": nets["judges"][0].weight.detach()}
        return found | {"rest": (nets["judges"][1], nets["wins"], generator.initial_seed(), own.value)}

    saved, restored = adversaries(0), adversaries(1)
    del restored["nets"]["wins"]
    path, maker = saved_at(tmp_path, saved), restored["nets"]["maker"]
    assert restore(restored, path) == "" and restored["nets"]["maker"] is maker
    zoo.assert_same(contents(restored), contents(saved))
    loaded = load(path)
    assert (list(loaded), type(loaded["optimizers"]), loaded["nets"]["judges"][1]) == (list(saved), list, 0)
    assert loaded["optimizers"][1]["state"][0]["step"] == 3 and list(load(path, only=["nets"])) == ["nets"]

    restore(other := adversaries(1), path, only=["nets"])
    assert (other["nets"]["wins"], other["more"][0][1].value) == ([0], 1)
    restore({"model": (model := nn.Linear(2, 2))}, path, keys={"model": "nets['maker']"})
    assert torch.equal(model.weight, maker.weight)
    assert list(load(Source(path, keys={"models": "nets"}), only=["models"])["models"]) == ["maker", "judges", "wins"]
    source = saved_at(tmp_path / "plain", {"plain": {"net": maker.state_dict()}})
    with pytest.raises(CheckpointError, match=r"plain\.absent"):
        restore({"model": model}, source, keys={"model": "plain.absent"})
    other["optimizers"].pop()
    with pytest.raises(CheckpointError, match=r"in the checkpoint, but not in the state: optimizers\[1\]"):
        restore(other, path)


class Phase(enum.Enum):
    WARM = "warm"
    DECAY = "decay"


class Pair(NamedTuple):
    loss: float
    step: int


class Word(str):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    sizes: tuple


@dataclasses.dataclass
class Progress:
    phase: Phase
    best: Pair
    average: torch.Tensor
    counts: dict


class Projector:
    def __init__(self, basis):
        self.basis = basis


def progress(number):
    phase = list(Phase)[number]
    return Progress(phase, Pair(0.5, number), torch.full((2,), number), {phase: Frozen((number,))})


def test_instances_take_their_class_from_the_live_value_and_otherwise_load_as_plain_data(tmp_path):
    def state(number):
        return {"progress": progress(number), "name": Word(number), "own": PerRank(list(Phase)[number])}

    saved, restored = state(1) | {"args": Namespace(lr=0.1)}, state(0) | {"args": None}
    path, average = saved_at(tmp_path, saved), restored["progress"].average
    restore(restored, path)
    assert repr(restored) == repr(saved) and type(restored["name"]) is Word and restored["progress"].average is average
    loaded = load(path)
    assert loaded["progress"].pop("average").tolist() == [1, 1] and type(loaded["name"]) is str
    plain = {"phase": "decay", "best": (0.5, 1), "counts": {"decay": {"sizes": (1,)}}}
    assert loaded == {"progress": plain, "name": "1", "own": ["decay"], "args": {"lr": 0.1}}
    with pytest.raises(CheckpointError, match=r"add_safe_globals: progress \(\S+\.Phase\)"):
        restore({"progress": None}, path)
    with torch.serialization.safe_globals([Progress, Phase, Pair, Frozen]):
        restore(restored := {"progress": None}, path)
        assert repr(restored["progress"]) == repr(load(path)["progress"]) == repr(progress(1))


def test_any_other_class_must_be_allowed(tmp_path):
    state = {"projector": Projector(torch.rand(2, 3).t())}
    with pytest.raises(CheckpointError, match=r"state\['projector'\]: a \S+\.Projector cannot .*add_safe_globals"):
        saved_at(tmp_path / "refused", state)
    with torch.serialization.safe_globals([Projector]):
        restore(restored := {"projector": None}, path := saved_at(tmp_path / "run", state))
    basis = restored["projector"].basis
    assert torch.equal(basis, state["projector"].basis) and basis.stride() == (1, 3)
    assert list(load(path)["projector"]) == ["basis"]
    with pytest.raises(CheckpointError, match="add_safe_globals"):
        restore({"projector": Projector(None)}, path)


def test_a_file_makes_us_import_nothing_and_call_nothing(tmp_path):
    marker = tmp_path / "ran"
    for name, argument in (("os.system", f"touch {marker}"), ("this.s", ""), ("io.FileIO", str(marker))):
        data = codec.encode(
            codec.Tagged("instance", dict(enumerate([name, "call", "first", (argument, "w"), None, [], {}]))), ()
        )
        assert codec.decode(data, "a file") == argument
    assert not marker.exists() and "this" not in sys.modules


def test_a_value_that_its_class_no_longer_takes_is_no_reason_to_fall_back(tmp_path):
    with Checkpointer(tmp_path, state := {"phase": Phase.WARM}) as ckpt:
        ckpt.save(1)
        state["phase"] = Phase.DECAY
        ckpt.save(2)
        state["phase"] = enum.Enum("Phase", {"WARM": "warm"}, module=__name__).WARM
        with pytest.raises(CheckpointError, match=r"a saved \S+\.Phase does not fit that class here"):
            ckpt.restore()


def test_what_cannot_be_saved_is_refused_at_the_first_restore_or_step(tmp_path):
    class Holder:
        calls = 0

        def state_dict(self):
            self.calls += 1
            return {"callback": print}

        load_state_dict = print

    with (
        Checkpointer(tmp_path, {"config": [object()]}) as ckpt,
        pytest.raises(CheckpointError, match=r"\['config'\]\[0\]"),
    ):
        ckpt.restore()
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with Checkpointer(tmp_path, {"holder": (holder := Holder())}, schedule=Schedule(every_steps=1000)) as ckpt:
        ckpt.step(ckpt.restore().step)
        assert holder.calls == 0, "before training, a state_dict may take an optimizer step of its own"
        optimizer.step()
        with pytest.raises(CheckpointError, match=r"\['holder'\]\['callback'\]"):
            ckpt.step(1)
    assert list_checkpoints(tmp_path) == []
