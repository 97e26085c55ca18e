"""A program that ends without closing its job loses no save, and does not end well if the last one has failed."""

import sys

import pytest

from ckpt_service import list_checkpoints, load
from tests.support.processes import run, starts_a_cluster

pytestmark = starts_a_cluster

PROGRAM = """
import atexit, multiprocessing, pathlib, sys, torch
from ckpt_service import Schedule, Source
from ckpt_service.integrations import dcp, plugin
from tests.support import local
from tests.support.stores.gated import Gate

gate, state = Gate(pathlib.Path(sys.argv[1])), {"weights": torch.ones(9_000_000)}
plugin.default_transport = local._transport
atexit.register((gate.folder / "log").write_text, "kept")  # it runs after ours

def opened(Checkpointer=local.Checkpointer):
    return Checkpointer(gate.url, state, schedule=Schedule(every_steps=1), storage_options=gate.options)

def defer(ckpt):
    with gate.holding():
        for step in (1, 2, 3):
            ckpt.step(step)

def fail(ckpt):
    gate.fail()
    ckpt.save(3)
"""
ENDINGS = {
    "a deferred save": ("defer(opened())", 0),
    "a deferred save, and sys.exit(0)": ("with opened() as ckpt: defer(ckpt); sys.exit(0)", 0),
    "a save under way, on Ray": ("import ckpt_service; opened(ckpt_service.Checkpointer).save(3)", 0),
    "a failed save": ("fail(opened())", 1),
    "a failed save, and sys.exit()": ("with opened() as ckpt: fail(ckpt); sys.exit()", 1),
    "a failed save in a fork": (
        "child = multiprocessing.get_context('fork').Process(target=lambda: fail(opened()))\n"
        "child.start(); child.join(); sys.exit(child.exitcode)",
        1,
    ),
    "a future that nobody asks": (
        "gate.fail(); dcp.async_save(state, checkpoint_id=Source(gate.url, storage_options=gate.options))",
        1,
    ),
}


@pytest.mark.slow
@pytest.mark.sweep("a deferred save", "a save under way, on Ray", "a failed save")
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_save_is_made_or_the_status_says_that_it_was_not(tmp_path, ending):
    code, status = ENDINGS[ending]
    result = run(sys.executable, "-c", PROGRAM + code, tmp_path, status=status)
    assert (tmp_path / "log").read_text() == "kept"
    if status:
        assert "the gate is shut" in result.stderr and not list_checkpoints(tmp_path / "run")
    else:
        assert list_checkpoints(tmp_path / "run")[-1].step == 3 and load(tmp_path / "run")["weights"].sum() == 9e6
