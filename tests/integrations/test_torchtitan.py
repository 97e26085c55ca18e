"""The manager, against torchtitan's real base class and containers. Its trainer needs a GPU and a nightly torch."""

import math
import signal

import pytest
import torch

from ckpt_service import CheckpointError, Rollback, Source, list_checkpoints, load
from ckpt_service.integrations import plugin
from tests.support import frameworks, local
from tests.support.frameworks import Crash, asked, crash
from tests.support.zoo import assert_same

if torch.cuda.is_available():  # none of these tests needs a GPU, so its host need not have torchtitan
    pytest.importorskip("torchtitan")

from tests.support.frameworks.titan_job import LAYERS, Job

STOCK = {"stock": True, "keep_latest_k": 0}  # its purge needs a process group


def after(step, job):
    return [batch for batch in job.batches if batch[0] > step]


def steps(folder):
    return [info.step for info in list_checkpoints(folder / "checkpoint/ckpt-service")]


def test_a_resume_has_the_losses_and_the_state_of_the_stock_managers_unbroken_run(tmp_path):
    stock = Job(tmp_path / "stock", [[0, 1], [2, 3]], **STOCK).train()
    with pytest.raises(Crash):
        Job(tmp_path, [[0, 1], [2, 3]]).train({4: crash})
    ours = Job(tmp_path, [[0, 1], [2, 3]], seed=7, keep_latest_k=2, export_dtype="bfloat16").train()
    assert ours.batches == after(3, stock) and steps(tmp_path) == [6, 9]
    assert_same(ours.whole(), stock.whole())
    weights = {name: tensor.bfloat16() for part in stock.parts for name, tensor in part.state_dict().items()}
    assert_same(load(tmp_path / "checkpoint/step-9")["model"], weights)
    assert Job(tmp_path, [[0, 1], [2, 3]], load_only=True).train(load_step=6).batches == after(6, stock)


def test_it_takes_over_from_the_stock_managers_folder_and_starts_a_run_from_the_weights_of_ours(tmp_path):
    with pytest.raises(Crash):
        (stock := Job(tmp_path, **STOCK)).train({3: crash})
    with pytest.raises(Crash):
        (ours := Job(tmp_path, seed=7)).train({3: crash})
    assert_same(ours.whole(), stock.whole())
    done = Job(tmp_path).train()
    with pytest.raises(Crash):
        (new := Job(tmp_path / "new", seed=7, initial_load_path=done.manager.url)).train({0: crash})
    assert_same(new.parts[0].state_dict(), done.parts[0].state_dict())
    assert torch.equal(new.whole()["ema.state.layers.0.bias.ema_params.decay_0p5"], done.parts[0].layers["0"].bias)


def test_an_operator_rolls_it_back_and_then_stops_it(tmp_path, opened):
    stock = Job(tmp_path / "stock", **STOCK).train()
    actions = {4: asked(opened, lambda one: one.restore(step=3)), 6: asked(opened, lambda one: one.stop())}
    with pytest.raises(SystemExit):
        (ours := Job(tmp_path)).train(actions)
    assert ours.batches == stock.batches[:10] + stock.batches[6:14] and steps(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize(("nan_after", "good_step"), [(4, 3), (7, 6)])
def test_after_a_nan_it_goes_back_and_its_loader_goes_on_even_from_the_last_step(
    tmp_path, opened, nan_after, good_step
):
    def spoil():
        opened[-1].saver.settle()
        job.parts[0].layers["0"].bias.data.fill_(math.nan)

    job = Job(tmp_path, options={"rollback": Rollback(), "on_hang": "exit"})
    job.train({nan_after: spoil})
    ((_, restored, rest),) = frameworks.rollbacks(job.batches)
    assert (restored, rest[-1][0]) == (good_step, 9) and all(math.isfinite(batch[2]) for batch in rest)
    assert [batch[1] for batch in job.batches] == list(range(1, len(job.batches) + 1))
    assert_same(Job(tmp_path, seed=7).train().whole(), job.whole())
    assert opened[0].session.settings.on_hang == "exit"


def test_a_rollback_on_a_metric_is_refused_at_the_start(tmp_path):
    with pytest.raises(CheckpointError, match="Give Rollback no metric"):
        Job(tmp_path, options={"rollback": Rollback(metric="loss")})


def test_interleaved_stages_resume_on_other_stages_and_under_fsdp(cpu_ranks, tmp_path):
    def scenario(rank, split, stop):
        plugin.default_transport = local._transport
        stages = [[number] for number in range(rank.number, LAYERS, rank.size)]
        job = (
            Job(tmp_path, stages, seed=stop)
            if split == "stages"
            else Job(tmp_path, mesh=rank.mesh(rank.size), exclude_from_loading=["dataloader"], load_only=True)
        )
        with pytest.raises(Crash):
            job.train({3: crash})
        return job.whole(), job.loader.count

    (first, _), (second, _) = cpu_ranks(2, scenario, "stages", 0)
    three = cpu_ranks(3, scenario, "stages", 7)
    assert_same({name: item for whole, _ in three for name, item in whole.items()}, first | second)
    assert [count for _, count in three] == [6, 6, 6]
    assert_same(cpu_ranks(2, scenario, "fsdp", 7)[0][0], first | second)


@pytest.mark.slow
def test_two_ranks_that_are_killed_resume_exactly(tmp_path):
    stock = frameworks.launched("titan_job", tmp_path / "stock", 2, stock=True)
    frameworks.launched("titan_job", tmp_path, 2, status=-signal.SIGKILL, kill_after=4)
    second = frameworks.launched("titan_job", tmp_path, 2, seed=7)
    assert second == [[batch for batch in batches if batch[0] > 3] for batches in stock]


def test_a_branch_with_its_own_schedule_goes_on_at_the_restored_step(tmp_path):
    main = Job(tmp_path).train()
    source = Source(main.manager.url, step=6, hyperparameters="live")
    branch = Job(tmp_path / "branch", seed=7, options={"init_from": source}).train()
    assert branch.batches == after(6, main)
    assert_same(branch.whole(), main.whole())
