"""The run in tests/fixtures/format-1, which every release must open whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import fully_shard

from ckpt_service import Keep, list_checkpoints, load
from tests.fixtures.format_1 import DATA, build, fsdp1
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.spec_reader import read_tensors
from tests.support.zoo import assert_same, whole

RUN = Path(__file__).parents[1] / "fixtures/format-1/run"
# By step, and then by the rank that saved.
EXPECTED = torch.load(RUN.parent / "expected.pt")


def check_other_state(state):
    assert repr(state["data"]) == repr(DATA)
    assert state["arrays"]["bf16"].dtype == torch.bfloat16 and state["arrays"]["bf16"].tolist() == [0, 1, 2]
    assert state["arrays"]["numpy"].dtype == np.int16 and state["arrays"]["numpy"].tolist() == [[0, 1], [2, 3]]


def test_it_is_listed_and_sound_and_its_rollback_is_followed():
    listed = [(info.step, info.kind, info.world_size, info.metrics) for info in list_checkpoints(RUN)]
    assert listed == [(1, "sharded", 2, {"loss": 1}), (2, "local", 2, {"loss": 0.5})]
    assert command("verify", RUN).count("ok ") == 2
    assert load(RUN)["own"][1].tolist() == [1, 1]


@pytest.mark.parametrize("step", [1, 2])
def test_it_loads_into_a_plain_model(step):
    loaded, state = load(RUN, step=step), build()
    for key in ("model", "optimizer", "scheduler"):
        state[key].load_state_dict(loaded[key])
    assert_same(whole(state["model"], state["optimizer"]), EXPECTED[step][0])
    assert state["scheduler"].get_last_lr() == [state["optimizer"].param_groups[0]["lr"]] == [0.05]
    check_other_state(loaded)


@pytest.mark.parametrize(
    ("size", "step", "wrap"), [(2, 1, fully_shard), (2, 2, fsdp1), (3, 1, fsdp1), (3, 2, fully_shard)]
)
def test_it_restores_on_as_many_ranks_and_on_more(cpu_ranks, size, step, wrap):
    def scenario(rank):
        state = build(wrap if wrap is fsdp1 else lambda model: wrap(model, mesh=rank.mesh(size)))
        assert rank.restore(state, RUN, step=step).step == step
        found = whole(state["model"], state["optimizer"])
        assert_same(found, EXPECTED[step][rank.number if (size, step) == (2, 2) else 0])
        check_other_state(rank.state)
        if size == 2:
            assert (torch.initial_seed(), state["own"].value.tolist()) == (10 * step + rank.number, [rank.number, step])

    cpu_ranks(size, scenario)


def test_a_job_goes_on_in_it(tmp_path):
    with Checkpointer(shutil.copytree(RUN, tmp_path / "run"), {"data": None}) as ckpt:
        assert ckpt.restore().step == 1
        ckpt.save(3)
    assert repr(load(tmp_path / "run")) == repr({"data": DATA})


def test_a_run_holds_both_formats_and_keep_prunes_both(tmp_path):
    run, state = shutil.copytree(RUN, tmp_path / "run"), {"data": None}
    with Checkpointer(run, state, incremental=True, keep=Keep(last=3)) as ckpt:
        ckpt.restore(strict=False)
        state["frozen"] = torch.arange(1000)
        base, second = (ckpt.save(step).wait() for step in (3, 4))
    assert (base.base, second.base) == (None, base.path)
    assert [info.step for info in list_checkpoints(run)] == [1, 3, 4]
    assert command("verify", run).count("ok ") == 3
    command("prune", run, "--keep-last", 1)
    assert [info.step for info in list_checkpoints(run)] == [3, 4]
    assert load(run)["frozen"].tolist() == list(range(1000))


@pytest.mark.parametrize("step", [1, 2])
def test_a_copy_of_it_has_the_same_content_in_todays_format(tmp_path, step):
    command("copy", RUN, tmp_path / "copy", "--step", step)
    old, new = read_tensors(Path(list_checkpoints(RUN)[step - 1].path)), read_tensors(tmp_path / "copy")
    assert {name: array.tobytes() for name, array in new.items()} == {
        name: array.tobytes() for name, array in old.items()
    }
    assert (tmp_path / "copy/manifest").read_bytes()[16] == 3
    check_other_state(load(tmp_path / "copy"))


@pytest.mark.parametrize("step", [1, 2])
def test_the_specification_is_enough_to_read_it(step):
    tensors = read_tensors(Path(list_checkpoints(RUN)[step - 1].path))
    for name, tensor in EXPECTED[step][0].items():
        stored = tensors[("optimizer", "model", *name.split("/")) if "/" in name else ("model", name)]
        assert (stored.shape[:-1], stored.tobytes()) == (tensor.shape, tensor.numpy().tobytes())
