"""Lightning goes back by itself, and its data goes on."""

import math
from contextlib import suppress

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping

from ckpt_service import Keep, Rollback, Schedule, list_checkpoints, load
from ckpt_service.errors import DivergedError
from ckpt_service.integrations.lightning import CheckpointCallback
from tests.support import frameworks
from tests.support.frameworks import Crash, asked, crash, rollbacks
from tests.support.frameworks.lightning_job import SAMPLES, Spoiling, Task, fit
from tests.support.offline import command
from tests.support.zoo import assert_same

# Each epoch has 8 steps of up to 3 batches.
EVERY_3 = Schedule(every_steps=3)


class Logging(Task):
    """Logs twice its loss as `name`."""

    def __init__(self, name, **how):
        super().__init__()
        self._name = name
        self._how = how

    def training_step(self, samples, index):
        loss = super().training_step(samples, index)
        self.log(self._name, 2 * loss, **self._how)
        return {"loss": loss}


def samples(batches):
    return [batch[1] for batch in batches]


def rolling_back(url, metric=None, **options):
    return CheckpointCallback(url, rollback=Rollback(metric=metric, patience=3), **options)


@pytest.mark.sweep("steps-7-schedule0", "epochs-10-None")
@pytest.mark.parametrize(("step", "schedule"), [(7, EVERY_3), (4, EVERY_3), (10, EVERY_3), (3, None), (10, None)])
@pytest.mark.parametrize("unit", ["steps", "epochs"])
def test_after_a_nan_the_data_goes_on_and_a_crash_changes_nothing(tmp_path, unit, step, schedule):
    end = {"max_epochs": 3}
    if unit == "steps":
        end = {"max_epochs": -1, "max_steps": 24}
    fit(stock := Task(), max_epochs=5)
    spoiling = Spoiling(step, run=tmp_path / "live", copy=tmp_path / "crashed")
    trainer = fit(live := Task(), spoiling, rolling_back(tmp_path / "live", schedule=schedule), **end)
    ((before, after, rest),) = rollbacks(live.batches)
    every = schedule.every_steps if schedule else 8
    assert after == max((step - 1) // every * every, 1)
    assert samples(live.batches) == samples(stock.batches)[: len(live.batches)]
    if unit == "steps":
        assert trainer.global_step == 24
    else:
        assert (trainer.global_step, len(live.batches)) == (24 - (before - after), 3 * SAMPLES // 2)
    assert_same(load(tmp_path / "live", only="model")["model"], live.state_dict())
    assert all(math.isfinite(batch[2]) for batch in rest)

    fit(resumed := Task(seed=7), rolling_back(tmp_path / "crashed", schedule=schedule), **end)
    assert resumed.batches == rest and resumed.seen == live.seen
    assert_same(resumed.state_dict(), live.state_dict())


def test_if_the_last_save_has_diverged_it_goes_back_unless_the_data_is_used_up(tmp_path):
    fit(stock := Task())
    fit(ours := Task(), Spoiling(11), rolling_back(tmp_path / "steps"), max_steps=12)
    assert [jump[:2] for jump in rollbacks(ours.batches)] == [(12, 8)]
    assert samples(ours.batches) == samples(stock.batches)[: len(ours.batches)]
    assert [(info.step, info.is_good) for info in list_checkpoints(tmp_path / "steps")][-1] == (12, True)
    with pytest.raises(DivergedError, match="step 8 has diverged"):
        fit(Task(), Spoiling(5), rolling_back(tmp_path / "epochs"), max_epochs=1)


def test_early_stopping_on_a_nan_does_not_end_it(tmp_path):
    trainer = fit(ours := Task(), Spoiling(11), EarlyStopping("val_loss"), rolling_back(tmp_path))
    assert [jump[:2] for jump in rollbacks(ours.batches)] == [(16, 8)]
    assert (trainer.current_epoch, trainer.global_step) == (3, 16)


def test_a_spike_of_the_loss_takes_it_back_with_no_save_in_between(tmp_path, device):
    callback = rolling_back(tmp_path, "loss", schedule=Schedule(every_steps=20))
    trainer = fit(ours := Task(), Spoiling(25, 1000), callback, max_epochs=-1, max_steps=32, accelerator=device)
    ((before, after, _),) = rollbacks(ours.batches)
    assert 27 <= before <= 30 and after in (1, 20)
    assert trainer.global_step == 32


@pytest.mark.parametrize(
    ("name", "how", "factor"),
    [
        ("loss", {}, 2),
        ("loss", {"on_step": False, "on_epoch": True}, 1),
        ("twice", {"on_step": True, "on_epoch": True}, 2),
    ],
)
def test_the_metric_is_the_mean_over_a_steps_batches(tmp_path, monkeypatch, name, how, factor):
    readings = frameworks.noted_readings(monkeypatch)
    fit(ours := Logging(name, **how), rolling_back(tmp_path, name), max_epochs=2)
    losses = {step: [batch[2] for batch in ours.batches if batch[0] == step] for step in range(1, 16)}
    assert readings == pytest.approx({step: factor * sum(some) / len(some) for step, some in losses.items()})


def test_a_metric_of_validation_is_judged_once_for_each(tmp_path, monkeypatch):
    readings = frameworks.noted_readings(monkeypatch)
    fit(Task(), rolling_back(tmp_path, "val_loss"))
    assert list(readings) == [8, 16]


def test_the_metric_is_no_score_for_keep(tmp_path):
    keep = Keep(last=9, best=1, metric="loss")
    fit(Task(), rolling_back(tmp_path, "loss", keep=keep, schedule=EVERY_3), max_epochs=1)
    assert [(info.step, info.metrics) for info in list_checkpoints(tmp_path)] == [(1, {}), (3, {}), (6, {}), (8, {})]


def test_a_thaw_at_the_start_of_a_skipped_epoch_is_not_lost_and_the_epochs_sums_start_again(tmp_path, opened):
    class Thawed(Task):
        @property
        def backbone(self):
            return self.net[0]

        def configure_optimizers(self):
            return torch.optim.AdamW(filter(lambda one: one.requires_grad, self.parameters()), lr=0.01)

        def training_step(self, samples, index):
            self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(samples, index)

    task = Thawed({17: asked(opened, lambda one: one.restore(step=3, skip_data=["data"]))})
    trainer = fit(task, BackboneFinetuning(1), CheckpointCallback(tmp_path, schedule=EVERY_3))
    ((_, _, rest),) = rollbacks(task.batches)
    assert task.backbone.weight.requires_grad and len(trainer.optimizers[0].param_groups) == 2
    assert trainer.callback_metrics["batches"] == len(rest)


@pytest.mark.parametrize("first_end", [{"max_steps": 12}, {}], ids=["ended", "crashed"])
def test_with_the_job_down_the_command_skips_to_the_newest_checkpoints_place(tmp_path, first_end):
    fit(stock := Task())
    with suppress(Crash):
        fit(first := Task({12: crash}), CheckpointCallback(tmp_path, schedule=EVERY_3), **first_end)
    command("restore", tmp_path, "--step", 3, "--skip-data", "data")
    fit(second := Task(seed=7), CheckpointCallback(tmp_path))
    assert samples(first.batches + second.batches) == samples(stock.batches)
    assert (second.batches[0][0], second.batches[-1][0]) == (4, 15)


def test_on_hang_reaches_the_job(tmp_path, opened):
    fit(Task(), CheckpointCallback(tmp_path, on_hang="exit"), max_steps=1)
    assert opened[-1].session.settings.on_hang == "exit"


@pytest.mark.slow
@pytest.mark.soak
def test_two_ranks_go_back_together_and_a_crash_changes_nothing(tmp_path):
    options = {"strategy": "ddp", "max_epochs": 5}
    stock = frameworks.launched("lightning_job", tmp_path / "stock", 2, stock=True, **options)
    live = frameworks.launched("lightning_job", tmp_path, 2, nan_at=4, **options)
    assert list(map(samples, live)) == list(map(samples, stock))
    resumed = frameworks.launched("lightning_job", tmp_path / "crashed", 2, seed=7, **options)
    assert resumed == [rest for batches in live for _, _, rest in rollbacks(batches)]
