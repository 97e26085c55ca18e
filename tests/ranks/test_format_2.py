"""The run in tests/fixtures/format-2, which every release must open whole."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from ckpt_service import list_checkpoints, load
from tests.fixtures.format_1 import DATA
from tests.fixtures.format_2 import Progress, build
from tests.support.local import Checkpointer
from tests.support.offline import command, report_of
from tests.support.spec_reader import read_tensors
from tests.support.zoo import assert_same, whole

RUN = Path(__file__).parents[1] / "fixtures/format-2/run"
# By step and then by the rank that saved: its model, and its stage.
EXPECTED = torch.load(RUN.parent / "expected.pt")


def test_it_is_listed_and_sound_and_its_rollback_its_ranking_and_its_record_are_read():
    first, second, third = list_checkpoints(RUN)
    assert (first.kind, first.base, second.base, third.kind) == ("sharded", None, first.path, "local")
    assert command("verify", RUN).count("ok ") == 3
    assert load(RUN, only=["own"])["own"][1].tolist() == [1, 2]
    assert load(RUN, step="best", only=["own"])["own"][1].tolist() == [1, 1]
    assert [job["commits"] for job in report_of(RUN)["jobs"]] == [3]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_it_restores_on_the_layout_that_saved_it(cpu_ranks, step):
    def scenario(rank):
        state, parts = build(lambda model: fully_shard(model, mesh=rank.mesh(2)), [rank.number])
        assert rank.restore(state, RUN, step=step).step == step
        model, stage = EXPECTED[step][rank.number]
        assert_same(whole(state["model"], state["optimizer"]), model)
        assert_same(whole(*parts[0]), stage)
        assert (torch.initial_seed(), state["own"].value.tolist()) == (10 * step + rank.number, [rank.number, step])

    cpu_ranks(2, scenario)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_job_on_one_rank_goes_on_from_it(tmp_path, step):
    state, parts = build()
    with Checkpointer(shutil.copytree(RUN, tmp_path / "run"), state) as ckpt:
        assert ckpt.restore(step=step).step == step
        assert ckpt.save(4).wait().step == 4
    assert_same(whole(state["model"], state["optimizer"]), EXPECTED[step][0][0])
    for pair, (_, stage) in zip(parts, EXPECTED[step], strict=True):
        assert_same(whole(*pair), stage)
    assert (repr(state["data"]), state["progress"]) == (repr(DATA), Progress(100 * step))


@pytest.mark.parametrize("step", [1, 2, 3])
def test_the_specification_is_enough_to_read_it(step):
    tensors = read_tensors(Path(list_checkpoints(RUN)[step - 1].path))
    for name, tensor in EXPECTED[step][0][0].items():
        stored = tensors[("optimizer", "model", *name.split("/")) if "/" in name else ("model", name)]
        assert (stored.shape[:-1], stored.tobytes()) == (tensor.shape, tensor.numpy().tobytes())
