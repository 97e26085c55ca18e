"""Trainer, Accelerate and Lightning resume a DeepSpeed job as if it had never stopped."""

import functools
import math
from collections import Counter

import pytest
import torch

from ckpt_service import Rollback, Schedule, list_checkpoints, load
from tests.support import deepspeed, zoo
from tests.support.deepspeed.frameworks import build_trainer, one_job, under_accelerate, under_lightning, under_trainer
from tests.support.frameworks import rollbacks
from tests.support.offline import command

pytestmark = deepspeed.MARKS

JOBS = {
    "trainer": under_trainer,
    "accelerate": under_accelerate,
    "lightning": functools.partial(under_lightning, schedule=Schedule(every_steps=3)),
    "lightning by epoch": under_lightning,
}


def call(ranks, size, job, layout, folder, **options):
    return ranks(size, functools.partial(job, layout=layout, folder=str(folder), **options))


@pytest.mark.sweep("cpu-trainer-zero3-bf16", "cpu-accelerate-zero2-bf16", "cpu-lightning by epoch-zero2-bf16")
@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
@pytest.mark.parametrize("framework", JOBS)
def test_a_job_that_crashes_goes_on_with_the_stock_frameworks_losses(ranks, framework, layout, tmp_path):
    job = JOBS[framework]
    stock = call(ranks, 2, job, layout, tmp_path / "stock", stock=True)
    first = call(ranks, 2, job, layout, tmp_path, crash_after=7)
    second = call(ranks, 2, job, layout, tmp_path, seed=1)
    for whole, before, after in zip(stock, first, second, strict=True):
        assert 0 < len(after) < len(whole) <= len(before) + len(after)
        assert before == whole[: len(before)] != whole
        assert after == whole[-len(after) :]


@pytest.mark.soak
def test_a_trainer_goes_on_at_another_stage_on_more_ranks_and_its_schedule_ends_with_it(cpu_ranks, tmp_path):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "save_steps": 2}
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
    first = call(cpu_ranks, 2, under_trainer, "zero3-bf16", tmp_path, crash_after=2, config=config, **sizes)
    second = call(cpu_ranks, 3, under_trainer, "zero1-bf16", tmp_path, seed=1, config=config, **sizes)
    assert second[0][0][0] == 3
    seen = Counter(sample for batches in (*first, *second) for _, samples, _ in batches for sample in samples)
    assert len(seen) == 44 and sorted(seen.values())[:-1] == [2] * 43  # the last batch is filled up
    last = load(tmp_path / "ckpt-service")
    assert last["optimizer"]["param_groups"][0]["lr"] == 0
    assert last["deepspeed"]["global_steps"] == second[0][-1][0]


@pytest.mark.sweep("zero2-bf16")
@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
def test_a_trainer_takes_over_a_folder_of_the_stock_one(cpu_ranks, layout, tmp_path):
    warmup = {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}
    options = {"config": {"scheduler": {"type": "WarmupLR", "params": warmup}}, "warmup_steps": 6}
    call(cpu_ranks, 2, under_trainer, layout, tmp_path, stock=True, crash_after=4, **options)
    stock = call(cpu_ranks, 2, under_trainer, layout, tmp_path / "stock", stock=True, **options)
    ours = call(cpu_ranks, 2, under_trainer, layout, tmp_path, **options)
    assert ours[0] == [batch for batch in stock[0] if batch[0] > 3]


def test_a_trainer_rolls_back_ends_with_its_best_model_and_exports_it(cpu_ranks, tmp_path):
    def run(rank):
        import deepspeed
        import transformers

        class Spoiling(transformers.TrainerCallback):
            steps = (4,)

            def on_step_begin(self, args, state, control, **_):
                if state.global_step in self.steps:
                    self.steps = ()
                    trainer._rank.fence()
                    trainer.deepspeed.optimizer.fp32_partitioned_groups_flat[0].data.fill_(math.nan)

        best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
        best |= {"metric_for_best_model": "loss", "greater_is_better": True}  # so the first
        options = {"checkpoint_options": {"rollback": Rollback()}}
        with one_job():
            trainer = build_trainer(rank, "zero3-bf16", tmp_path, callbacks=[Spoiling()], options=options, **best)
            trainer.train()
            with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
                weights = {name: zoo.full(one) for name, one in trainer.model.named_parameters()}
        return trainer.batches, trainer.state.best_model_checkpoint, weights

    from transformers import GPT2LMHeadModel

    batches, best, weights = cpu_ranks(2, run)[0]
    ((_, back_to, since),) = rollbacks(batches)
    assert back_to == 4 and all(math.isfinite(loss) for *_, loss in since)
    assert best != list_checkpoints(tmp_path / "ckpt-service")[-1].path
    command("export", best, tmp_path / "out")
    exported = GPT2LMHeadModel.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    zoo.assert_same(dict(exported.named_parameters()), weights)


@pytest.mark.soak
def test_a_trainer_with_lora_at_stage_3_stores_the_frozen_weights_once(cpu_ranks, tmp_path):
    stock = call(cpu_ranks, 2, under_trainer, "zero3-bf16", tmp_path / "stock", stock=True, lora=True)
    call(cpu_ranks, 2, under_trainer, "zero3-bf16", tmp_path, crash_after=7, lora=True)
    assert list_checkpoints(tmp_path / "ckpt-service")[-1].base
    resumed = call(cpu_ranks, 2, under_trainer, "zero3-bf16", tmp_path, seed=1, lora=True)
    assert resumed[0] == [batch for batch in stock[0] if batch[0] > 6]


def test_with_save_only_model_a_trainer_saves_only_the_masters(cpu_ranks, tmp_path):
    call(cpu_ranks, 2, under_trainer, "zero2-bf16", tmp_path, save_only_model=True, max_steps=3)
    saved = load(tmp_path / "ckpt-service")
    assert saved.keys().isdisjoint({"optimizer", "scheduler", "deepspeed"})
    assert saved["model"]["transformer.wte.weight"].dtype == torch.float32
