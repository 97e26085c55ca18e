"""Lightning resumes as if it had never stopped."""

import functools
import signal
from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    ModelCheckpoint,
    ModelPruning,
    WeightAveraging,
)
from torch.utils.data import DataLoader

from ckpt_service import CheckpointError, Keep, Schedule, list_checkpoints, load
from ckpt_service.integrations.lightning import CheckpointCallback
from ckpt_service.rank.rank import Rank
from tests.support import frameworks, local
from tests.support.frameworks import Crash, asked, crash
from tests.support.frameworks.lightning_job import SAMPLES, Task, fit
from tests.support.offline import restore
from tests.support.stores.gated import Gate
from tests.support.zoo import assert_same

launched = functools.partial(frameworks.launched, "lightning_job")


def steps(url):
    return [info.step for info in list_checkpoints(url)]


def after(step, batches):
    return [batch for batch in batches if batch[0] > step]


@pytest.mark.parametrize(("end", "step"), [({"max_epochs": 1}, 8), ({"max_steps": 11}, 11)])
def test_a_finished_run_has_its_weights_saved_trains_no_more_and_goes_on_if_it_is_made_longer(tmp_path, end, step):
    fit(stock := Task())
    fit(first := Task(), CheckpointCallback(tmp_path), **end)
    assert_same(load(tmp_path, only="model")["model"], first.state_dict())
    fit(again := Task(seed=7), CheckpointCallback(tmp_path), **end)
    assert again.batches == [] and steps(tmp_path)[-1] == step
    fit(longer := Task(seed=7), CheckpointCallback(tmp_path))
    assert longer.batches == after(step, stock.batches) and longer.seen == stock.seen


def test_a_job_that_a_callback_has_stopped_for_now_goes_on(tmp_path):
    fit(stock := Task())
    first = Task({3: lambda: setattr(first.trainer, "should_stop", True)})
    fit(first, CheckpointCallback(tmp_path), accumulate_grad_batches=1, limit_val_batches=0, max_epochs=1)
    fit(ours := Task(), CheckpointCallback(tmp_path), accumulate_grad_batches=1, max_epochs=1)
    assert [one[1] for one in first.batches + ours.batches] == [one[1] for one in stock.batches if one[0] <= 8]


def test_a_module_may_log_in_another_way_after_a_resume(tmp_path):
    class Logging(Task):
        is_shown = False

        def training_step(self, samples, _):
            self.log("samples", samples.sum().float(), self.is_shown, on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(samples, _)

    with pytest.raises(Crash):
        fit(Logging({4: crash}), CheckpointCallback(tmp_path, schedule=Schedule(3)), max_epochs=1)
    Logging.is_shown = True
    trainer = fit(Logging(), CheckpointCallback(tmp_path), max_epochs=1)
    assert trainer.progress_bar_metrics["samples"] == sum(range(SAMPLES))


def test_a_save_after_an_epoch_that_fails_is_made_up_for_by_the_next(tmp_path, opened):
    gate = Gate(tmp_path)
    actions = {7: gate.fail, 9: lambda: (opened[-1].saver.settle(), gate.open())}
    fit(Task(actions), CheckpointCallback(gate.url, storage_options=gate.options))
    assert steps(tmp_path / "run") == [16, 24]


def test_a_resume_with_another_batch_size_goes_on_after_as_many_samples(tmp_path):
    with pytest.raises(Crash):
        fit(first := Task({2: crash}), CheckpointCallback(tmp_path, schedule=Schedule(2)), max_epochs=1)
    fit(second := Task(seed=7), CheckpointCallback(tmp_path), batch_size=4, max_epochs=1)
    assert sorted(sample for _, samples, _ in first.batches + second.batches for sample in samples) == [*range(SAMPLES)]


def test_a_run_for_debugging_neither_saves_nor_resumes(tmp_path):
    fit(Task(), CheckpointCallback(tmp_path), max_epochs=1)
    fit(task := Task(), CheckpointCallback(tmp_path), fast_dev_run=True)
    assert steps(tmp_path) == [8] and [one[0] for one in task.batches] == [1]


def test_a_second_fit_of_one_trainer_goes_on_as_it_would_without_us_and_finds_another_callbacks_best(tmp_path):
    def twice(*callbacks):
        trainer = fit(task := Task(), *callbacks, ModelCheckpoint(tmp_path / str(len(callbacks))), max_epochs=1)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(task, DataLoader(range(SAMPLES), 2), DataLoader(range(4), 2))
        return task.batches, trainer.validate(dataloaders=DataLoader(range(4)), ckpt_path="best", weights_only=False)

    assert twice(CheckpointCallback(tmp_path / "run")) == twice()
    assert steps(tmp_path / "run") == [8, 16]


def test_hooks_that_change_nothing_cost_no_second_restore_and_a_snapshot_serves_both(tmp_path, monkeypatch):
    class Starting(Task):
        def on_train_epoch_start(self):
            self.net[0].bias.data.mul_(self.factor)

    tiers, restore = [], Rank.restore

    def noting_tier(*args, **kwargs):
        restored = restore(*args, **kwargs)
        tiers.append(restored.tier)
        return restored

    monkeypatch.setattr(Rank, "restore", noting_tier)
    for Starting.factor, count in ((1, 1), (0.5, 2)):
        fit(stock := Starting(), max_epochs=1)
        callback = CheckpointCallback(tmp_path / str(count), schedule=Schedule(3, memory_every_steps=1))
        with pytest.raises(Crash):
            fit(Starting({5: crash}), callback, max_epochs=1)
        tiers.clear()
        fit(ours := Starting(seed=7), callback, max_epochs=1)
        assert tiers == ["memory"] * count
        assert_same(ours.state_dict(), stock.state_dict())


def test_pruning_is_refused_before_training(tmp_path):
    with pytest.raises(CheckpointError, match="ModelPruning cannot be resumed exactly"):
        fit(task := Task(), ModelPruning("l1_unstructured", verbose=0), CheckpointCallback(tmp_path))
    assert task.batches == []


def test_an_operator_rolls_it_back_to_before_a_thaw(tmp_path, opened):
    class Thawed(Task):
        @property
        def backbone(self):
            return self.net[0]

        def configure_optimizers(self):
            return torch.optim.AdamW(filter(lambda one: one.requires_grad, self.parameters()), lr=0.01)

    fit(stock := Thawed(), BackboneFinetuning(1), enable_checkpointing=False)
    task = Thawed({10: asked(opened, lambda one: one.restore(step=3))})
    fit(task, BackboneFinetuning(1), CheckpointCallback(tmp_path, schedule=Schedule(every_steps=3)))
    assert task.batches == [one for one in stock.batches if one[0] <= 11] + after(3, stock.batches)


@pytest.mark.sweep("16")
@pytest.mark.parametrize("width", [16, 600])
def test_averaged_weights_and_early_stopping_resume_and_keep_goes_by_a_logged_metric(tmp_path, width):
    def callbacks():
        return WeightAveraging(), EarlyStopping("val_loss", min_delta=100, patience=3)

    def ours():
        return CheckpointCallback(tmp_path / "run", keep=Keep(best=1, metric="val_loss"))

    fit(stock := Task(width=width), *callbacks(), max_epochs=9, default_root_dir=tmp_path)
    with pytest.raises(Crash):
        fit(Task({18: crash}, width=width), *callbacks(), ours(), max_epochs=9)
    trainer = fit(task := Task(seed=7, width=width), *callbacks(), ours(), max_epochs=9)
    assert task.batches == after(16, stock.batches) and trainer.global_step == 32
    assert_same(task.state_dict(), stock.state_dict())
    kept = list_checkpoints(tmp_path / "run")
    assert len(kept) <= 2 and kept[-1].metrics == {"val_loss": trainer.callback_metrics["val_loss"].item()}


def test_it_takes_over_from_a_stock_checkpoint_and_then_prefers_its_own(tmp_path):
    fit(Task(), stock := ModelCheckpoint(tmp_path / "stock"), max_epochs=1)
    for epochs, first in ((2, 9), (3, 17)):
        fit(task := Task(), CheckpointCallback(tmp_path / "run"), ckpt_path=stock.best_model_path, max_epochs=epochs)
        assert (task.batches[0][0], task.seen) == (first, epochs * SAMPLES)


def test_a_file_of_a_run_that_averaged_its_weights_gives_the_trained_ones(tmp_path):
    fit(Task(), WeightAveraging(), stock := ModelCheckpoint(tmp_path), max_epochs=1)
    saved, model = torch.load(stock.best_model_path, weights_only=False), Task()
    restore({"model": model}, stock.best_model_path)
    assert_same(model.state_dict(), saved["current_model_state"])
    restore({"model": model}, stock.best_model_path, keys={"model": "state_dict"})
    assert_same(model.state_dict(), saved["state_dict"])


def test_an_operator_rolls_it_back_across_an_epoch_and_then_stops_it(tmp_path, opened):
    fit(stock := Task())
    task = Task({10: asked(opened, lambda one: one.restore(step=3)), 13: asked(opened, lambda one: one.stop())})
    fit(task, CheckpointCallback(tmp_path, schedule=Schedule(every_steps=3)), min_epochs=3)
    assert task.batches == [one for one in stock.batches if one[0] <= 11] + [
        one for one in stock.batches if 3 < one[0] <= 14
    ]
    assert steps(tmp_path)[-1] == 14


@pytest.mark.slow
@pytest.mark.sweep("model_parallel")
@pytest.mark.parametrize("strategy", ["ddp", "model_parallel", "fsdp1"])
def test_two_ranks_that_are_killed_resume_exactly_and_then_on_one(tmp_path, strategy):
    stock = launched(tmp_path / "stock", 2, strategy=strategy, stock=True)
    launched(tmp_path, 2, status=-signal.SIGKILL, strategy=strategy, kill_after=4)
    second = launched(tmp_path, 2, status=-signal.SIGKILL, strategy=strategy, kill_after=7, seed=7)
    assert second == [[batch for batch in batches if 3 < batch[0] <= 7] for batches in stock]
    model, last = Task(), tmp_path / "stock/last.ckpt"
    state = {"model": model, "optimizer": (optimizer := model.configure_optimizers()[0][0])}
    with local.Checkpointer(tmp_path / "taken", state) as ckpt:
        assert last.is_dir() == (strategy != "ddp") and ckpt.restore(last).step == 12
    assert {one["step"].item() for one in optimizer.state.values()} == {12}
    fit(alone := Task(seed=7), CheckpointCallback(tmp_path / "run"))
    assert alone.batches[0][0] == 7 and Counter(len(batch[1]) for batch in alone.batches) == {2: 10 + 22}


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_a_run_on_a_gpu_that_is_killed_resumes_exactly(tmp_path, strategy):
    options = {"strategy": strategy, "accelerator": "cuda"}
    (stock,) = launched(tmp_path / "stock", 1, stock=True, **options)
    launched(tmp_path, 1, status=-signal.SIGKILL, kill_after=4, **options)
    assert launched(tmp_path, 1, seed=7, **options) == [after(3, stock)]


@pytest.mark.slow
def test_sigterm_saves_at_a_boundary_and_then_ends_the_process(tmp_path):
    launched(tmp_path, 1, status=-signal.SIGTERM, kill_after=4, signal=int(signal.SIGTERM))
    stopped = steps(tmp_path / "run")[-1]
    fit(stock := Task())
    fit(ours := Task(seed=7), CheckpointCallback(tmp_path / "run"))
    assert stopped > 4 and ours.batches == after(stopped, stock.batches) != []


@pytest.mark.slow
@pytest.mark.sweep("10-calls0")
@pytest.mark.parametrize(("number", "calls"), [(signal.SIGUSR1, ["requeue 77"]), (signal.SIGTERM, [])])
def test_under_slurm_its_signal_saves_and_then_requeues_the_job(tmp_path, monkeypatch, number, calls):
    """The stand-in for scontrol notes what the run has when it is called."""
    scontrol, notes = tmp_path / "scontrol", tmp_path / "notes"
    scontrol.write_text(
        f'#!/bin/sh\necho "$*" >> {notes}\nls {tmp_path}/run/checkpoints/*/manifest* > {tmp_path}/had\n'
    )
    scontrol.chmod(0o755)
    notes.touch()
    slurm = {"NTASKS": 1, "JOB_ID": 77, "JOB_NAME": "train", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=":")
        for name, value in slurm.items():
            patch.setenv(f"SLURM_{name}", str(value))
        launched(tmp_path, 1, status=-number, kill_after=4, signal=int(number))
    stopped = steps(tmp_path / "run")[-1]
    assert notes.read_text().splitlines() == calls and stopped > 4
    assert not calls or f"step-{stopped}/" in (tmp_path / "had").read_text()
