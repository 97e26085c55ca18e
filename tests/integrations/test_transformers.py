"""Hugging Face's Trainer resumes as if it had never stopped, and its arguments keep their meaning."""

import functools
import shutil
import signal
from collections import Counter

import pytest
import transformers

from ckpt_service import CheckpointError, list_checkpoints, load
from ckpt_service.integrations.transformers import Trainer, TrainerMixin
from tests.support import frameworks
from tests.support.frameworks import Crash, asked, crash
from tests.support.frameworks.trainer import SAMPLES, build
from tests.support.zoo import assert_same


class SavingEachStep(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = True


def crashed(folder, after, kind=Trainer, **arguments):
    with pytest.raises(Crash):
        (trainer := build(kind, folder, {after: crash}, **arguments)).train()
    return trainer


def trained(kind, folder, resume=None, **arguments):
    (trainer := build(kind, folder, **arguments)).train(resume)
    return trainer


def logged(trainer):
    return [{name: entry.get(name) for name in ("step", "loss", "eval_loss")} for entry in trainer.state.log_history]


def steps(folder):
    return [info.step for info in list_checkpoints(folder / "ckpt-service")]


@pytest.mark.parametrize("lora", [False, True])
def test_it_saves_the_stock_trainers_steps_and_a_finished_run_trains_no_more(tmp_path, lora):
    stock = trained(transformers.Trainer, tmp_path / "stock", lora=lora)
    assert logged(trained(Trainer, tmp_path, lora=lora)) == logged(stock)
    assert steps(tmp_path) == sorted(int(one.name.split("-")[1]) for one in tmp_path.glob("stock/checkpoint-*"))
    assert bool(list_checkpoints(tmp_path / "ckpt-service")[1].base) == lora
    again = trained(Trainer, tmp_path, resume=True, seed=7, lora=lora)
    assert again.batches == []
    assert_same(again.model.state_dict(), stock.model.state_dict())


@pytest.mark.sweep("sizes0", "sizes2")
@pytest.mark.parametrize("sizes", [(1, 3), (4, 3), (5, 3), (2, 2), (6, 1)])
def test_a_resume_with_another_global_batch_uses_each_sample_once_and_a_second_resume_keeps_to_it(tmp_path, sizes):
    sizes = dict(zip(("per_device_train_batch_size", "gradient_accumulation_steps"), sizes, strict=True))
    first = crashed(tmp_path, 3)
    shutil.copytree(tmp_path / "ckpt-service", tmp_path / "copy/ckpt-service")
    second = trained(Trainer, tmp_path, resume=True, **sizes)
    used = [sample for _, samples, _ in first.batches + second.batches for sample in samples]
    assert sorted(used[:SAMPLES]) == sorted(used[SAMPLES:]) == list(range(SAMPLES))
    assert second.state.global_step == second.state.max_steps == steps(tmp_path)[-1]
    assert second.lr_scheduler.get_last_lr() == [0, 0]
    batches = []
    for after in (4, 6):
        with pytest.raises(Crash):
            trainer = build(Trainer, tmp_path / "copy", {after: crash}, **sizes)
            trainer.add_callback(SavingEachStep())
            trainer.train(resume_from_checkpoint=True)
        batches += trainer.batches
    last = trained(Trainer, tmp_path / "copy", resume=True, **sizes)
    assert batches + last.batches == second.batches
    assert_same(last.model.state_dict(), second.model.state_dict())


def test_more_epochs_after_the_end_have_the_rates_of_the_longer_schedule(tmp_path):
    def rates(trainer):
        return {entry["step"]: entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry}

    stock = rates(trained(transformers.Trainer, tmp_path / "stock", logging_steps=1))
    trained(Trainer, tmp_path, logging_steps=1, num_train_epochs=1)
    ours = rates(trained(Trainer, tmp_path, resume=True, logging_steps=1))
    assert [ours[step] for step in range(9, 17)] == [stock[step] for step in range(9, 17)]


@pytest.mark.parametrize("first", [Trainer, transformers.Trainer])
def test_a_checkpoint_with_only_the_model_is_not_resumed_from(tmp_path, first):
    crashed(tmp_path, 4, first, save_only_model=True)
    with pytest.raises(CheckpointError, match="was saved with save_only_model=True"):
        trained(Trainer, tmp_path, resume=True, save_only_model=True)


def test_a_job_that_saves_only_the_model_resumes_exactly_from_a_whole_checkpoint(tmp_path):
    stock = trained(transformers.Trainer, tmp_path / "stock")
    crashed(tmp_path, 4)
    ours = trained(Trainer, tmp_path, resume=True, seed=7, save_only_model=True)
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    assert "optimizer" not in load(tmp_path / "ckpt-service")


def test_a_resume_starts_from_the_batch_size_that_was_found(tmp_path):
    class Cramped(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if len(inputs["labels"]) > 3 and self.state.global_step == 0:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, *args, **kwargs)

    finding = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    unbroken = trained(Cramped, tmp_path / "unbroken", **finding)
    crashed(tmp_path, 4, Cramped, **finding)
    assert trained(Cramped, tmp_path, resume=True, **finding).batches == [one for one in unbroken.batches if one[0] > 3]


def test_a_save_that_a_callback_asks_for_within_a_step_is_made_after_it(tmp_path):
    stock = trained(transformers.Trainer, tmp_path / "stock")
    handler = signal.getsignal(signal.SIGTERM)
    actions = {1: lambda: trainer._save_checkpoint(trainer.model, None), 2: crash}
    with pytest.raises(Crash):
        (trainer := build(Trainer, tmp_path, actions, enable_jit_checkpoint=True)).train()
    assert signal.getsignal(signal.SIGTERM) is handler
    assert trained(Trainer, tmp_path, resume=True).batches == [one for one in stock.batches if one[0] > 2]


def test_batches_in_any_order_are_refused_at_the_start(tmp_path):
    with pytest.raises(CheckpointError, match="in_order=False"):
        trained(Trainer, tmp_path, dataloader_num_workers=1, dataloader_in_order=False)


@pytest.mark.parametrize("lora", [False, True])
def test_it_takes_over_from_the_stock_trainers_last_folder(tmp_path, lora):
    stock = trained(transformers.Trainer, tmp_path / "stock", lora=lora)
    crashed(tmp_path, 4, transformers.Trainer, lora=lora)
    with pytest.raises(Crash):
        build(Trainer, tmp_path, {7: crash}, lora=lora).train(resume_from_checkpoint=True)
    assert trained(Trainer, tmp_path, resume=True, lora=lora).batches == [one for one in stock.batches if one[0] > 6]


def test_an_operator_rolls_it_back_across_an_epoch_and_then_stops_it(tmp_path, opened):
    stock = trained(transformers.Trainer, tmp_path / "stock")
    ours = build(
        Trainer,
        tmp_path,
        {10: asked(opened, lambda one: one.restore(step=3)), 13: asked(opened, lambda one: one.stop())},
    )
    ours.train()
    assert ours.batches == [one for one in stock.batches if one[0] <= 11] + [
        one for one in stock.batches if 3 < one[0] <= 14
    ]
    assert steps(tmp_path)[-1] == 14


def test_a_stop_within_an_epoch_is_not_taken_for_its_end(tmp_path, opened):
    by_epoch = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    stock = trained(transformers.Trainer, tmp_path / "stock", **by_epoch)
    build(Trainer, tmp_path, {9: asked(opened, lambda one: one.stop())}, **by_epoch).train()
    assert steps(tmp_path) == [8, 10]
    ours = trained(Trainer, tmp_path, resume=True, seed=7, **by_epoch)
    assert logged(ours) == logged(stock)
    assert_same(ours.model.state_dict(), stock.model.state_dict())


def test_a_subclass_takes_the_mixin_and_a_url_and_a_run_is_never_buried(tmp_path, s3_server):
    class Theirs(transformers.Trainer):
        def __init__(self, *args, scale, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

    url, storage = f"s3://runs/{tmp_path.name}", {"storage_options": s3_server.options}
    options = {"scale": 2, "checkpoint_url": url, "checkpoint_options": storage}
    trainer = trained(type("Mixed", (TrainerMixin, Theirs), {}), tmp_path, options=options, max_steps=4)
    assert [(info.step, "loss" in info.metrics) for info in list_checkpoints(url, **storage)] == [(3, False), (4, True)]
    with pytest.raises(CheckpointError, match="already has checkpoints"):
        trainer.train()


def test_a_release_that_lacks_a_method_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(CheckpointError, match=r"does not work with transformers .* no _run_epoch"):
        build(Trainer, tmp_path)


launched = functools.partial(frameworks.launched, "trainer")


@pytest.mark.parametrize(
    ("version", "use_cpu"),
    [
        *(pytest.param(one, True, marks=[pytest.mark.slow, pytest.mark.soak]) for one in (1, 2)),
        *(pytest.param(one, False, marks=pytest.mark.gpu) for one in (1, 2)),
    ],
)
def test_two_ranks_under_fsdp_that_are_killed_resume_exactly_and_then_on_one(tmp_path, version, use_cpu):
    config = {"version": version, "sync_module_states": not use_cpu}
    sharded = {"fsdp": True, "fsdp_config": config, "use_cpu": use_cpu, "num_train_epochs": 3}
    stock = launched(tmp_path / "stock", 2, stock=True, save_strategy="no", **sharded)
    launched(tmp_path, 2, status=-signal.SIGKILL, kill_after=4, **sharded)
    shutil.copytree(tmp_path / "ckpt-service", tmp_path / "copy/ckpt-service")
    assert launched(tmp_path, 2, seed=7, **sharded) == [[one for one in batches if one[0] > 3] for batches in stock]
    batches = [batch for batches in stock for batch in batches if batch[0] <= 3]
    batches += trained(Trainer, tmp_path / "copy", resume=True, num_train_epochs=3, use_cpu=use_cpu).batches
    assert Counter(sample for _, samples, _ in batches for sample in samples) == dict.fromkeys(range(SAMPLES), 3)


@pytest.mark.slow
def test_two_ranks_that_are_killed_resume_exactly_and_then_on_one_that_a_signal_stops(tmp_path):
    stock = launched(tmp_path / "stock", 2, stock=True, num_train_epochs=3)
    launched(tmp_path, 2, status=-signal.SIGKILL, kill_after=4, num_train_epochs=3)
    second = launched(tmp_path, 2, status=-signal.SIGKILL, kill_after=7, num_train_epochs=3, seed=7)
    assert second == [[batch for batch in batches if 3 < batch[0] <= 7] for batches in stock]
    shutil.copytree(tmp_path / "ckpt-service", tmp_path / "copy/ckpt-service")
    more = {"per_device_train_batch_size": 3, "num_train_epochs": 3}
    alone = trained(Trainer, tmp_path / "copy", resume=True, **more).batches
    batches = [batch for batches in stock for batch in batches if batch[0] <= 6] + alone
    assert Counter(sample for _, samples, _ in batches for sample in samples) == dict.fromkeys(range(SAMPLES), 3)
    launched(tmp_path, 1, status=-signal.SIGTERM, kill_after=6, signal=int(signal.SIGTERM), **more)
    stopped = steps(tmp_path)[-1]
    rest = trained(Trainer, tmp_path, resume=True, **more).batches
    assert stopped > 6 and [batch[:2] for batch in rest] == [batch[:2] for batch in alone if batch[0] > stopped]
