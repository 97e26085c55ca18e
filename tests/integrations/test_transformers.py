"""Hugging Face's Trainer resumes as if it had never stopped, and its arguments keep their meaning."""

import functools
import shutil
import signal
from collections import Counter

import pytest
import transformers
from transformers import EarlyStoppingCallback

from ckpt_service import CheckpointError, list_checkpoints
from ckpt_service.integrations.transformers import Trainer, TrainerMixin
from tests.support import frameworks
from tests.support.frameworks import Crash, asked, crash
from tests.support.frameworks.trainer import SAMPLES, build
from tests.support.zoo import assert_same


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


@pytest.mark.parametrize(
    ("after", "resumed", "arguments"),
    [
        (4, 3, {}),
        (10, 9, {"lora": True}),
        (9, 8, {"save_steps": 8, "eval_strategy": "epoch"}),
        (9, 8, {"save_strategy": "epoch", "eval_strategy": "epoch"}),
        (
            7,
            6,
            {
                "max_steps": 11,
                "optim": "schedule_free_adamw",
                "lr_scheduler_type": "constant",
                "eval_strategy": "steps",
            },
        ),
    ],
)
def test_a_resume_has_the_losses_the_log_and_the_weights_of_the_stock_trainers_unbroken_run(
    tmp_path, after, resumed, arguments
):
    stock = trained(transformers.Trainer, tmp_path / "stock", **arguments)
    crashed(tmp_path, after, **arguments)
    ours = trained(Trainer, tmp_path, resume=True, seed=7, **arguments)
    assert ours.batches == [batch for batch in stock.batches if batch[0] > resumed]
    assert logged(ours) == logged(stock)
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    assert steps(tmp_path) == sorted(int(one.name.split("-")[1]) for one in tmp_path.glob("stock/checkpoint-*"))
    assert bool(list_checkpoints(tmp_path / "ckpt-service")[1].base) == ("lora" in arguments)
    assert trained(Trainer, tmp_path, resume=True, **arguments).batches == []


@pytest.mark.parametrize("batch_size", [1, 4, 5])
def test_a_resume_with_another_global_batch_uses_each_sample_once(tmp_path, batch_size):
    first = crashed(tmp_path, 3)
    second = trained(Trainer, tmp_path, resume=True, per_device_train_batch_size=batch_size)
    used = [sample for _, samples, _ in first.batches + second.batches for sample in samples]
    assert sorted(used[:SAMPLES]) == sorted(used[SAMPLES:]) == list(range(SAMPLES))
    assert second.state.global_step == second.state.max_steps == steps(tmp_path)[-1]
    assert second.lr_scheduler.get_last_lr() == [0, 0]


def test_the_best_model_outlives_the_limit_and_a_resume_and_is_loaded_at_the_end(tmp_path):
    def arguments():
        best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
        often = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
        return {
            **best,
            **often,
            "callbacks": [EarlyStoppingCallback(4)],
            "restore_callback_states_from_checkpoint": True,
        }

    stock = trained(transformers.Trainer, tmp_path / "stock", **arguments())
    crashed(tmp_path, 7, **arguments())
    ours = trained(Trainer, tmp_path, resume=True, seed=7, **arguments())
    assert ours.state.global_step == stock.state.global_step < stock.state.max_steps
    assert steps(tmp_path) == [stock.state.best_global_step, stock.state.global_step]
    assert ours.state.best_model_checkpoint == list_checkpoints(tmp_path / "ckpt-service")[0].path
    ours.save_model(tmp_path / "final")
    assert_same(type(stock.model).from_pretrained(tmp_path / "final").state_dict(), stock.model.state_dict())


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
        *(pytest.param(one, True, marks=pytest.mark.slow) for one in (1, 2)),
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
