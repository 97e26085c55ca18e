"""Branches and grown models under the frameworks, and the example that does it all."""

import runpy
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from ckpt_service import Source, list_checkpoints, load
from ckpt_service.integrations.lightning import CheckpointCallback
from ckpt_service.integrations.transformers import Trainer
from tests.support import local
from tests.support.frameworks import lightning_job
from tests.support.frameworks.trainer import SAMPLES, After, build
from tests.support.offline import command, restore
from tests.support.processes import ROOT
from tests.support.zoo import assert_same, resized, whole


def test_the_example_pins_branches_grows_averages_and_exports(tmp_path, tiny_llama, monkeypatch, device):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--model", str(tiny_llama)])
    monkeypatch.setattr("ckpt_service.Checkpointer", local.Checkpointer)
    example = runpy.run_path(ROOT / "examples/branch_and_grow.py")["main"]
    example.__globals__["command"] = command
    example()

    fork, last = list_checkpoints(tmp_path / "main")
    assert (fork.step, fork.pin, last.step) == (10, "where the annealing starts", 25)
    branch = list_checkpoints(tmp_path / "annealed")
    assert [(info.step, info.parent) for info in branch] == [(step, fork.path) for step in (15, 20, 25)]
    assert [info.metrics["next_rate"] for info in branch] == pytest.approx([5e-5 * 2 / 3, 5e-5 / 3, 0])
    assert load(branch[-1].path)["sampler"] == load(last.path)["sampler"]
    assert load(branch[-1].path)["optimizer"]["state"][0]["step"] == 25

    exported, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(problems.values())
    assert exported.config.vocab_size == 384 + 8 and exported.lm_head.weight is exported.model.embed_tokens.weight
    last_three = [load(info.path)["model"] for info in branch]
    for name, tensor in exported.state_dict().items():
        torch.testing.assert_close(tensor, torch.stack([one[name] for one in last_three]).mean(0), atol=0, rtol=3e-7)
        assert not tensor.equal(last_three[-1][name])


def test_a_folder_of_transformers_grows(tiny_llama):
    saved = whole(model := AutoModelForCausalLM.from_pretrained(tiny_llama))
    model.resize_token_embeddings(392, mean_resizing=False)
    for parameter in model.parameters():
        parameter.data.normal_()
    expected = resized(saved, whole(model))
    restore({"model": model, "config": model.config}, tiny_llama, resize=True, only=["model"])
    assert_same(whole(model), expected)


def test_a_trainer_branches_with_more_tokens_and_its_own_schedule(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "greater_is_better": True}
    (main := build(Trainer, tmp_path / "main", lr_scheduler_type="constant", **best)).train()
    source = Source(tmp_path / "main/ckpt-service", step=6, resize=True, hyperparameters="live")
    options = {"checkpoint_options": {"init_from": source}}
    settings = {"learning_rate": 1e-3, "adam_beta2": 0.9, "weight_decay": 0.5}
    branch = build(Trainer, tmp_path / "branch", options=options, seed=1, **settings, **best)
    branch.add_callback(After({7: lambda: inherited.append(branch.state.best_metric)}))
    inherited = []
    branch.model.resize_token_embeddings(SAMPLES + 8, mean_resizing=False)
    branch.train()

    assert [batch[:2] for batch in branch.batches] == [batch[:2] for batch in main.batches if batch[0] > 6]
    rates = [line["learning_rate"] for line in branch.state.log_history if "loss" in line and line["step"] > 6]
    assert rates == pytest.approx([1e-3 * (16 - step) / 16 for step in range(7, 16, 2)])
    group = branch.optimizer.param_groups[0]
    assert (group["betas"], group["weight_decay"], inherited) == ((0.9, 0.9), 0.5, [None])
    command("export", tmp_path / "branch/ckpt-service", tmp_path / "out", "--step", branch.state.best_global_step)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), branch.model.state_dict())


def test_lightning_branches_with_its_own_schedule(tmp_path):
    class Annealing(lightning_job.Task):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.002)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    lightning_job.fit(main := lightning_job.Task(), CheckpointCallback(tmp_path / "main"), max_epochs=2)
    source = Source(tmp_path / "main", step=8, hyperparameters="live")
    callback = CheckpointCallback(tmp_path / "branch", init_from=source)
    trainer = lightning_job.fit(branch := Annealing(seed=1), callback, max_epochs=2)
    later = [batch for batch in main.batches if batch[0] > 8]
    assert branch.batches[:3] == later[:3] and [one[:2] for one in branch.batches] == [one[:2] for one in later]
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.002 * 0.5**8)
