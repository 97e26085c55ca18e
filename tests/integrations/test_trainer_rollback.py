"""Trainer goes back by itself, and its data goes on."""

import math
import shutil

import pytest
import torch
import transformers

from ckpt_service import CheckpointError, Keep, Rollback, Schedule, list_checkpoints, load
from ckpt_service.errors import DivergedError
from ckpt_service.integrations.transformers import Trainer
from tests.fixtures.plug_ins_2 import FOLDER, RUNS
from tests.support import frameworks
from tests.support.frameworks import Crash, asked, crash, rollbacks
from tests.support.frameworks.trainer import SAMPLES, Spoiling, build
from tests.support.offline import command
from tests.support.table import Life, data
from tests.support.table.trainer import job as small_job
from tests.support.zoo import assert_same

ROLLBACK = {"rollback": Rollback()}
# Each epoch has 8 steps of up to 3 batches.
LONG = {"max_steps": 40, "learning_rate": 1e-3}


def trained(folder, *callbacks, options=ROLLBACK, actions=(), **arguments):
    trainer = build(Trainer, folder, actions, callbacks=callbacks, options={"checkpoint_options": options}, **arguments)
    trainer.output = trainer.train(resume_from_checkpoint=True)
    return trainer


def samples(batches):
    return [batch[1] for batch in batches]


def stock_samples(folder, **arguments):
    (stock := build(transformers.Trainer, folder / "stock", save_strategy="no", **arguments)).train()
    return samples(stock.batches)


def checkpoints(folder):
    return list_checkpoints(folder / "ckpt-service")


@pytest.mark.sweep("epochs-7")
@pytest.mark.parametrize("step", [2, 4, 7, 10])
@pytest.mark.parametrize("unit", ["steps", "epochs"])
def test_after_a_nan_the_data_goes_on_and_a_crash_changes_nothing(tmp_path, unit, step):
    arguments = {"num_train_epochs": 3, "logging_nan_inf_filter": False}
    if unit == "steps":
        arguments["max_steps"] = 24
    live = trained(tmp_path / "live", Spoiling(step, copy=tmp_path / "crashed"), **arguments)
    ((before, after, rest),) = rollbacks(live.batches)
    assert after == max((step - 1) // 3 * 3, 1)
    assert samples(live.batches) == stock_samples(tmp_path, num_train_epochs=4)[: len(live.batches)]
    if unit == "steps":
        assert live.state.global_step == 24
    else:
        assert (live.state.global_step, len(live.batches)) == (24 - (before - after), 3 * SAMPLES // 2)
    assert live.lr_scheduler.get_last_lr() == [0, 0]
    assert_same(load(tmp_path / "live/ckpt-service", only="model")["model"], live.model.state_dict())
    logged = [entry for entry in live.state.log_history if "loss" in entry]
    assert [entry["step"] for entry in logged] == list(range(2, live.state.global_step + 1, 2))
    assert all(math.isfinite(entry["loss"]) for entry in logged)

    resumed = trained(tmp_path / "crashed", seed=7, **arguments)
    assert resumed.batches == rest
    assert resumed.output.training_loss == live.output.training_loss
    assert resumed.state.log_history[:-1] == live.state.log_history[:-1]
    assert_same(resumed.model.state_dict(), live.model.state_dict())


def test_it_goes_back_to_a_snapshot_even_if_a_callback_makes_it_restore_twice(tmp_path, opened):
    class Shifting(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **_):
            model.transformer.ln_f.bias.data.add_(1)

    options = ROLLBACK | {"schedule": Schedule(memory_every_steps=1)}
    ours = trained(tmp_path, Shifting(), Spoiling(3), options=options, save_steps=100, num_train_epochs=1)
    ((_, after, rest),) = rollbacks(ours.batches)
    assert after == 2 and math.isfinite(rest[-1][2])
    assert samples(ours.batches) == stock_samples(tmp_path, num_train_epochs=1)
    assert ours.model.transformer.ln_f.bias.mean().item() == pytest.approx(1, abs=0.1)


@pytest.mark.soak
def test_trouble_that_stays_ends_the_job_after_max_tries(tmp_path):
    class AlwaysSpoiling(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 4:
                model.transformer.ln_f.weight.data.fill_(math.nan)

    with pytest.raises(CheckpointError, match="used up max_tries=2"):
        trained(tmp_path, AlwaysSpoiling(), options={"rollback": Rollback(max_tries=2)}, max_steps=6)


def test_if_the_last_save_has_diverged_a_run_by_steps_goes_back_and_one_by_epochs_raises(tmp_path):
    ours = trained(tmp_path / "steps", Spoiling(6), max_steps=6)
    assert [jump[:2] for jump in rollbacks(ours.batches)] == [(6, 3)]
    assert samples(ours.batches) == stock_samples(tmp_path, max_steps=9)
    assert (checkpoints(tmp_path / "steps")[-1].step, checkpoints(tmp_path / "steps")[-1].is_good) == (6, True)
    with pytest.raises(DivergedError, match="step 8 has diverged"):
        trained(tmp_path / "epochs", Spoiling(8), num_train_epochs=1)


def test_a_rollback_that_leaves_no_data_ends_the_run_with_a_checkpoint_of_its_state(tmp_path, opened):
    back = {7: asked(opened, lambda one: one.restore(step=3, skip_data=["data"]))}
    ours = trained(tmp_path, options={}, actions=back, num_train_epochs=1)
    assert ours.state.global_step == checkpoints(tmp_path)[-1].step == 3
    assert trained(tmp_path, seed=7, num_train_epochs=1).batches == []


@pytest.mark.sweep("cpu-loss-30", "cuda-loss-30", "cuda-loss-nan", "cuda-grad_norm-30")
@pytest.mark.parametrize(
    ("metric", "factor"), [("loss", 30), ("loss", math.nan), ("grad_norm", 30), ("eval_loss", 30)], ids=str
)
def test_a_spike_of_the_metric_takes_it_back_with_no_save_in_between(tmp_path, device, metric, factor):
    arguments = LONG | {"save_steps": 20, "logging_steps": 100, "use_cpu": device == "cpu"}
    if metric == "eval_loss":
        arguments |= {"eval_strategy": "steps", "eval_steps": 1}
    options = {"rollback": Rollback(metric=metric, patience=3)}
    ours = trained(tmp_path, Spoiling(25, factor), options=options, **arguments)
    ((before, after, _),) = rollbacks(ours.batches)
    assert 27 <= before <= 30 and after in (1, 20)
    assert ours.state.global_step == 40


def test_the_metric_is_the_steps_loss_and_is_no_score_for_keep(tmp_path, monkeypatch):
    readings = frameworks.noted_readings(monkeypatch)
    options = {"rollback": Rollback(metric="loss"), "keep": Keep(last=9, best=1, metric="loss")}
    ours = trained(tmp_path, options=options, num_train_epochs=1)
    losses = {step: sum(batch[2] for batch in ours.batches if batch[0] == step) for step in range(1, 9)}
    assert readings == pytest.approx(losses)
    logged = {entry["step"]: entry["loss"] for entry in ours.state.log_history if "loss" in entry}
    found = [(info.step, info.metrics.get("loss")) for info in checkpoints(tmp_path)]
    assert found == [(1, None), (3, None), (6, logged[6]), (8, logged[8])]


def test_the_best_model_is_of_the_steps_that_count(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "save_total_limit": 1}
    # The loss falls, so the best of all would be the spoilt one.
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    options = {"rollback": Rollback(metric="loss", patience=5)}
    ours = trained(tmp_path, Spoiling(26, 30), options=options, **LONG, **best)
    assert len(rollbacks(ours.batches)) == 1 and ours.state.best_global_step == 3
    assert_same(load(ours.state.best_model_checkpoint, only="model")["model"], ours.model.state_dict())


@pytest.mark.parametrize("count", [200, 12], ids=["endless", "short"])
@pytest.mark.parametrize("kind", [data.Stream, data.SizedStream])
def test_a_run_by_steps_reads_on_until_it_has_them_all(tmp_path, opened, kind, count):
    back = {4: asked(opened, lambda one: one.restore(step=1, skip_data=["data"]))}
    life = Life(tmp_path, opened=opened, watch=lambda step: back.pop(step, lambda: None)())
    small_job(lambda: kind(count=count), max_steps=6)(life)
    assert [batch[0] for batch in life.batches] == [1, 2, 3, 4, 5, 2, 3, 4, 5, 6]
    assert [index for batch in life.batches for index in batch[1]["index"]] == [at % count for at in range(40)]


def test_what_a_callback_does_as_a_skipped_epoch_begins_is_not_lost(tmp_path, opened):
    class Freezing(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **_):
            if state.epoch == 1:
                model.transformer.ln_f.requires_grad_(False)

    back = {17: asked(opened, lambda one: one.restore(step=3, skip_data=["data"]))}
    ours = trained(tmp_path, Freezing(), options={}, actions=back, num_train_epochs=3)
    third = next(info for info in checkpoints(tmp_path) if info.step == 3)
    name = "transformer.ln_f.weight"
    assert torch.equal(ours.model.state_dict()[name], load(third.path, only="model")["model"][name])


@pytest.mark.sweep("2")
@pytest.mark.parametrize("size", [2, 3])
def test_with_the_job_down_the_command_skips_to_the_newest_checkpoints_place(tmp_path, size):
    with pytest.raises(Crash):
        (first := build(Trainer, tmp_path, {9: crash})).train()
    command("restore", tmp_path / "ckpt-service", "--step", 3, "--skip-data", "data")
    second = trained(tmp_path, options={}, seed=7, per_device_train_batch_size=size, ignore_data_skip=True)
    used = [sample for batch in samples(first.batches + second.batches) for sample in batch]
    assert used == [sample for batch in stock_samples(tmp_path) for sample in batch]
    assert second.batches[0][0] == 4 and second.state.global_step == second.state.max_steps
    assert second.lr_scheduler.get_last_lr() == [0, 0]


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_it_can_go_back_to_a_checkpoint_that_has_no_key_for_the_data(tmp_path, opened, name):
    job, step = RUNS[name]
    job(stock := Life(tmp_path / "stock", is_stock=True))
    back = {step: asked(opened, lambda one: one.restore(step=step, skip_data=["data"]))}
    ours = Life(shutil.copytree(FOLDER / name, tmp_path / "ours"), opened=opened, seed_number=7)
    ours.watch = lambda step: back.pop(step, lambda: None)()
    job(ours)
    assert [batch[:2] for batch in ours.batches] == [[step + 1, batch[1]] for batch in stock.batches[step:]]


def test_on_hang_reaches_the_job(tmp_path, opened):
    trained(tmp_path, options={"on_hang": "exit"}, max_steps=1)
    assert opened[-1].session.settings.on_hang == "exit"


def test_no_other_key_may_be_skipped(tmp_path):
    with pytest.raises(CheckpointError, match=r"skip_data lists trainer, but .* under 'data'"):
        trained(tmp_path, options={"rollback": Rollback(skip_data=["trainer"])})


@pytest.mark.slow
@pytest.mark.sweep("ddp")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_go_back_together_and_one_goes_on_from_a_crash_just_then(tmp_path, strategy):
    arguments = {"num_train_epochs": 4, "per_device_train_batch_size": 1}
    if strategy == "fsdp":
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2, "sync_module_states": False}}
    by_rank = frameworks.launched("trainer", tmp_path, 2, nan_at=7, **arguments)
    jumps = [rollbacks(batches) for batches in by_rank]
    assert [[jump[:2] for jump in found] for found in jumps] == [[(jumps[0][0][0], 6)]] * 2
    order = [one + other for one, other in zip(*map(samples, by_rank), strict=True)]
    assert order == stock_samples(tmp_path, num_train_epochs=4)
    alone = trained(tmp_path / "crashed", seed=7, num_train_epochs=4)
    assert samples(alone.batches) == order[-len(jumps[0][0][2]) :] and alone.batches[0][0] == 7
