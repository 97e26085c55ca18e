"""Every optimizer of pytorch_optimizer and timm that resumes exactly with torch does so with us."""

import copy
import functools
import pydoc
import re
import warnings

import pytest
import torch

from ckpt_service import CheckpointError
from ckpt_service.state import random_states
from tests.support import resuming, zoo
from tests.support.resuming import AFTER, BEFORE, assert_resumes, mlp, seeded

pytestmark = pytest.mark.slow


def makers(library):
    if library == "timm":
        timm = resuming.timm_optim()
        names = [*timm.list_optimizers(), "lookahead_adamw"]
        return {name: functools.partial(timm.create_optimizer_v2, opt=name, lr=0.01) for name in names}
    import pytorch_optimizer as library

    def wrapped(wrap, model):
        return wrap(torch.optim.AdamW(model.parameters(), lr=0.01))

    def sharpness_aware(kind, model):
        return kind(model.parameters(), torch.optim.AdamW, lr=0.01)

    def plain(name, model):
        special = {
            "ranger21": {"num_iterations": 20},
            "adashift": {"keep_num": 2},
            "alice": {"rank": 4, "leading_basis": 2},
        }
        low_rank = {"rank": 2, "update_proj_gap": 5, "scale": 0.25, "projection_type": "std"}
        special |= {"galore": low_rank, "fira": low_rank}
        return library.create_optimizer(model, name, lr=0.01, **special.get(name, {}))

    found = {name: functools.partial(plain, name) for name in library.get_supported_optimizers()}
    wrappers = library.Lookahead, library.OrthoGrad, library.TRAC, library.ScheduleFreeWrapper, library.Magma
    found |= {f"{wrap.__name__} wrapper": functools.partial(wrapped, wrap) for wrap in wrappers}
    return found | {"SAM": functools.partial(sharpness_aware, library.SAM)}


def train(state, optimizer, steps):
    model = state["model"]

    def closure(step):
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = (model(torch.randn(4, 8, generator=torch.Generator().manual_seed(step))) - 1).square().mean()
            loss.backward(
                create_graph=getattr(optimizer, "is_second_order", "hess" in type(optimizer).__name__.lower())
            )
        return loss

    for step in steps:
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()
        closure(step)
        optimizer.step(functools.partial(closure, step))
    return zoo.whole(model)


def resumes_with_torch(build):
    """None if it does not even train here, as those that need a GPU or a process group do not."""
    try:
        expected = train(*seeded(build, 0), [*BEFORE, *AFTER])
    except Exception:
        return None
    try:
        state, optimizer = seeded(build, 0)
        train(state, optimizer, BEFORE)
        kept, drawn = copy.deepcopy({key: item.state_dict() for key, item in state.items()}), random_states.capture()
        state, optimizer = seeded(build, 1)
        for key, item in state.items():
            item.load_state_dict(kept[key])
        random_states.put_back(drawn)
        zoo.assert_same(train(state, optimizer, AFTER), expected)
    except Exception:
        return False
    return True


def resume_allowing_what_is_refused(folder, build):
    """Returns the classes that were refused by name, one after another."""
    allowed = []
    while True:
        try:
            with torch.serialization.safe_globals(allowed):
                assert_resumes(folder / str(len(allowed)), build, train)
            return allowed
        except CheckpointError as error:
            found = re.search(r"a ([\w.]+) cannot be .*add_safe_globals", str(error))
            if not (found and isinstance(kind := pydoc.locate(found[1]), type)) or kind in allowed:
                raise
            allowed.append(kind)


@pytest.mark.sweep("timm-50")
@pytest.mark.parametrize(("library", "at_least"), [("pytorch_optimizer", 100), ("timm", 50)])
def test_what_resumes_exactly_with_torch_does_so_with_us(tmp_path, library, at_least):
    outcomes, failures = {}, {}
    for name, make in makers(library).items():

        def build(make=make):
            return {"model": (model := mlp()), "optimizer": (optimizer := make(model))}, optimizer

        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            if not (with_torch := resumes_with_torch(build)):
                outcomes[name] = "does not train here" if with_torch is None else "not exact with torch"
                continue
            try:
                allowed = resume_allowing_what_is_refused(tmp_path / name, build)
                outcomes[name] = f"exact with {', '.join(kind.__name__ for kind in allowed)}" if allowed else "exact"
            except Exception as error:
                failures[name] = repr(error)[:300]
    print({kind: [name for name in outcomes if outcomes[name] == kind] for kind in set(outcomes.values())})
    assert failures == {}
    assert list(outcomes.values()).count("exact") >= at_least
