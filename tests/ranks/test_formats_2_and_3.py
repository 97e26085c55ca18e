"""The runs in tests/fixtures/format-2 and format-3, which every release must open whole."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from ckpt_service import Keep, list_checkpoints, load
from tests.fixtures.format_1 import DATA
from tests.fixtures.format_2 import Progress, build
from tests.fixtures.format_3 import PARENT, REASON
from tests.support.local import Checkpointer
from tests.support.offline import command, report_of
from tests.support.spec_reader import read_tensors
from tests.support.zoo import assert_same, whole

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=[2, 3], ids=["format-2", "format-3"])
def run(request):
    return FIXTURES / f"format-{request.param}/run"


@pytest.fixture
def expected(run):
    """By step and then by the rank that saved: its model, and its stage."""
    return torch.load(run.parent / "expected.pt")


def test_format_3_has_its_parent_its_pin_its_divergence_and_the_data_that_it_skipped(tmp_path):
    run = shutil.copytree(FIXTURES / "format-3/run", tmp_path / "run")
    infos = list_checkpoints(run)
    assert {info.parent for info in infos} == {f"{PARENT}/checkpoints/000001-000001-step-0"}
    assert report_of(run)["parent"] == infos[0].parent
    assert [(info.pin, info.is_good, info.left_behind) for info in infos] == [
        (None, True, False),
        (REASON, True, False),
        (None, True, True),
        (None, False, True),
    ]
    assert infos[1].base == infos[0].path
    command("verify", run)
    state, _ = build()
    with Checkpointer(run, state, keep=Keep(last=1)) as ckpt:
        assert (ckpt.restore().step, state["progress"]) == (2, Progress(400))
        assert ckpt.save(5).wait().parent == infos[0].parent
    assert [info.step for info in list_checkpoints(run) if info.is_good] == [1, 2, 5]


def test_format_2_is_listed_and_sound_and_its_rollback_its_ranking_and_its_record_are_read():
    run = FIXTURES / "format-2/run"
    first, second, third = list_checkpoints(run)
    assert (first.kind, first.base, second.base, third.kind) == ("sharded", None, first.path, "local")
    assert command("verify", run).count("ok ") == 3
    assert load(run, only=["own"])["own"][1].tolist() == [1, 2]
    assert load(run, step="best", only=["own"])["own"][1].tolist() == [1, 1]
    assert [job["commits"] for job in report_of(run)["jobs"]] == [3]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_it_restores_on_the_layout_that_saved_it(cpu_ranks, run, expected, step):
    def scenario(rank):
        state, parts = build(lambda model: fully_shard(model, mesh=rank.mesh(2)), [rank.number])
        assert rank.restore(state, run, step=step).step == step
        model, stage = expected[step][rank.number]
        assert_same(whole(state["model"], state["optimizer"]), model)
        assert_same(whole(*parts[0]), stage)
        assert (torch.initial_seed(), state["own"].value.tolist()) == (10 * step + rank.number, [rank.number, step])

    cpu_ranks(2, scenario)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_job_on_one_rank_goes_on_from_it(tmp_path, run, expected, step):
    state, parts = build()
    with Checkpointer(shutil.copytree(run, tmp_path / "run"), state) as ckpt:
        assert ckpt.restore(step=step).step == step
        assert ckpt.save(4).wait().step == 4
    assert_same(whole(state["model"], state["optimizer"]), expected[step][0][0])
    for pair, (_, stage) in zip(parts, expected[step], strict=True):
        assert_same(whole(*pair), stage)
    assert (repr(state["data"]), state["progress"]) == (repr(DATA), Progress(100 * step))


@pytest.mark.parametrize("step", [1, 2, 3])
def test_the_specification_is_enough_to_read_it(run, expected, step):
    tensors = read_tensors(Path(list_checkpoints(run)[step - 1].path))
    for name, tensor in expected[step][0][0].items():
        stored = tensors[("optimizer", "model", *name.split("/")) if "/" in name else ("model", name)]
        assert (stored.shape[:-1], stored.tobytes()) == (tensor.shape, tensor.numpy().tobytes())
