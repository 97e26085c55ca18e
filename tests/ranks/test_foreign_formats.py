"""Checkpoints that the real tools wrote restore into FSDP with their moments, and train on alike."""

import argparse
import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import s3fs
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

from ckpt_service import Source, load
from tests.support import originals, zoo
from tests.support.local import Checkpointer
from tests.support.originals import LAYOUTS, NEXT_STEPS, STEPS, check_restore, outcome, plain_job
from tests.support.zoo import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"


def check_everywhere(ranks, source, expected):
    return [ranks(size, check_restore, layout, source, expected)[0] for size, layout in LAYOUTS][-1]


def test_a_plain_torch_save_restores_into_fsdp1_with_shard_grad_op_and_bf16(ranks, device, tmp_path):
    job = plain_job()
    job.model.to(device)
    job.device = torch.device(device)
    job.train(*STEPS)
    torch.save({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, tmp_path / "plain.pt")
    expected = outcome(job)

    def scenario(rank, layout):
        job = zoo.build(rank, layout, seed=7, model=originals.Net)
        rank.restore(job.state, tmp_path / "plain.pt")
        assert_same(job.whole(), expected["whole"])
        assert job.train(*NEXT_STEPS) == pytest.approx(expected["losses"], rel=0.05)

    for layout in ("fsdp1-gradop-bf16", "fsdp1-gradop-bf16-orig"):
        ranks(2, scenario, layout)
    check_everywhere(ranks, tmp_path / "plain.pt", expected)


class Settings:
    """A class of the user's, which no other program has."""


def bystanders():
    return {
        "args": argparse.Namespace(lr=1),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
        "own": Settings(),
    }


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.items()}


@pytest.mark.parametrize(
    ("nest", "options"),
    [
        (lambda m, o: {"model_state_dict": m, "optimizer_state_dict": o, "loss": torch.ones(()), "step": 2}, {}),
        (lambda m, o: {"state_dict": prefixed("module.", m), "optim": o, "iteration": np.int64(2), **bystanders()}, {}),
        (lambda m, o: {"net": prefixed("_orig_mod.module.", m), "opt": o, "iter_num": 2}, {"pickle_protocol": 4}),
        (lambda m, o: {"run": {"whatever": m, "adam": o, "global_step": torch.tensor(2)}}, {}),
        (
            lambda m, o: {"model": m, "optimizer": o, "step": 2, **bystanders()},
            {"_use_new_zipfile_serialization": False},
        ),
    ],
    ids=["tutorial", "ddp", "compiled", "nested", "old format"],
)
def test_torch_save_files_as_people_write_them(cpu_ranks, tmp_path, nest, options):
    job = plain_job()
    job.train(*STEPS)
    torch.save(nest(job.model.state_dict(), job.optimizer.state_dict()), tmp_path / "any name", **options)
    restored = check_everywhere(cpu_ranks, tmp_path / "any name", outcome(job))
    assert restored.step == 2
    assert any("matched by the order of parameters in the checkpoint's state dict" in note for note in restored.notes)


def test_a_bare_state_dict_or_a_pickled_module_gives_the_weights(cpu_ranks, tmp_path):
    model = plain_job().model
    torch.save(model.state_dict(), tmp_path / "bare.pth")
    torch.save(model, tmp_path / "module.pth")

    def scenario(rank):
        for name in ("bare.pth", "module.pth"):
            job = zoo.build(rank, "fsdp2", seed=7, model=originals.Net)
            assert rank.restore(job.state, tmp_path / name, only=["model"]).step == 0
            assert_same(job.whole(), zoo.whole(model))

    cpu_ranks(2, scenario)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_zero(cpu_ranks, stage):
    folder = FIXTURES / f"zero{stage}"
    restored = check_everywhere(cpu_ranks, folder, torch.load(folder / "expected.pt"))
    assert (restored.step, restored.notes[0].startswith(f"read as DeepSpeed ZeRO stage {stage}")) == (2, True)


def test_deepspeed_zero_1_with_bf16_and_accumulation_in_fp32_gives_the_master_weights(cpu_ranks):
    def scenario(rank):
        job = zoo.build(rank, "fsdp2", seed=7, model=originals.Net)
        rank.restore(job.state, FIXTURES / "zero1-bf16")
        return job.whole()

    found, expected = cpu_ranks(2, scenario)[0], torch.load(FIXTURES / "zero1-bf16/expected.pt")["whole"]
    frozen = [name for name in expected if name.startswith(("blocks.1.up", "blocks.1.down"))]
    assert_same(found, expected | {name: expected[name].bfloat16().float() for name in frozen})


@pytest.mark.parametrize(("in_state", "in_group"), [(5000, 0), (None, 5000)], ids=["FusedAdam", "FusedLamb"])
def test_deepspeeds_step_is_taken_from_where_its_optimizer_counts(tmp_path, in_state, in_group):
    shutil.copytree(FIXTURES / "zero2", tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*/*optim_states.pt"):
        saved = torch.load(file, pickle_module=StandIns, weights_only=False)
        inner = saved["optimizer_state_dict"]["base_optimizer_state"]
        for state in inner["state"].values():
            state.pop("step") if in_state is None else state.update(step=in_state)
        for group in inner["param_groups"]:
            group["step"] = in_group
        kept = ("zero_stage", "partition_count", "single_partition_of_fp32_groups", "base_optimizer_state")
        fields = {name: saved["optimizer_state_dict"][name] for name in kept} | {"zero_stage": 2}
        torch.save({"optimizer_state_dict": fields}, file)
    assert {float(state["step"]) for state in load(tmp_path)["optimizer"]["state"].values()} == {5000}


class StandIns:
    """A pickle module that needs no DeepSpeed."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("deepspeed"):
                return type(name, (), {"__init__": lambda *_: None})
            return super().find_class(module, name)


def test_lightning(cpu_ranks):
    path = FIXTURES / "lightning/last.ckpt"
    restored = check_everywhere(cpu_ranks, path, torch.load(path.with_name("expected.pt")))
    assert (restored.step, "model: read the prefix 'net.' of every name as ''" in restored.notes) == (2, True)

    def with_scheduler(rank):
        job = zoo.build(rank, "fsdp2", model=originals.Net)
        rank.restore({**job.state, "schedule": (scheduler := ExponentialLR(job.optimizer, 0.9))}, path)
        scheduler.step()
        return scheduler.last_epoch, job.optimizer.param_groups[0]["lr"]

    assert cpu_ranks(2, with_scheduler)[0] == (3, 0.01 * 0.5**3)


@pytest.mark.parametrize(("size", "layout"), [(3, "fsdp2"), (2, "ddp")])
def test_dcp(cpu_ranks, tmp_path, size, layout):
    def save(rank):
        job = zoo.build(rank, layout, model=originals.Net)
        job.train(*STEPS)
        model, optimizer = get_state_dict(job.model, job.optimizer)
        dcp.save({"app": {"model": model, "optim": optimizer}, "step": 2}, checkpoint_id=tmp_path)
        return outcome(job)

    restored = check_everywhere(cpu_ranks, tmp_path, cpu_ranks(size, save)[0])
    assert (restored.step, "optimizer: parameters were matched by the names in the checkpoint" in restored.notes) == (
        2,
        True,
    )


def test_accelerate(cpu_ranks, tmp_path):
    from accelerate import Accelerator

    job, accelerator = plain_job(), Accelerator(cpu=True)
    job.model, job.optimizer = accelerator.prepare(job.model, job.optimizer)
    job.train(*STEPS)
    accelerator.save_state(tmp_path)
    restored = check_everywhere(cpu_ranks, tmp_path, outcome(job))
    assert any("the model here, as it was before wrapping" in note for note in restored.notes)


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=zoo.WORDS, tie_word_embeddings=True, use_cache=False, **sizes))
    model.model.layers[1].requires_grad_(False)
    return model


class LlamaJob(zoo.Job):
    def loss(self, step):
        words = torch.randint(zoo.WORDS, (1, 6), generator=torch.Generator().manual_seed(step))
        return self.model(words, labels=words).loss


@pytest.mark.slow
@pytest.mark.sweep("two groups")
@pytest.mark.parametrize(("decay", "layouts"), [(0.1, LAYOUTS[1:]), (0.0, LAYOUTS[:1])], ids=["two groups", "flat"])
def test_hugging_face_trainer(cpu_ranks, tmp_path, decay, layouts):
    """A flat parameter cannot be in two groups, so it takes them only if their settings are equal."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    options = {"max_steps": 10, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
    samples = [{"input_ids": words, "labels": words} for words in torch.randint(zoo.WORDS, (32, 6))]
    trainer = Trainer(
        llama(0), TrainingArguments(tmp_path, weight_decay=decay, **options), None, samples, callbacks=[Stop()]
    )
    trainer.train()
    expected = outcome(LlamaJob(trainer.model, trainer.optimizer, None))

    def scenario(rank, layout):
        model = llama(7)
        model = zoo.wrap(rank, model, layout, units=(type(model.model.layers[0]),))
        named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        groups = [{"params": [p for name, p in named if ("norm" in name) == is_norm]} for is_norm in (False, True)]
        job = LlamaJob(model, zoo.adamw(groups if decay else groups[:1]), rank.device)
        state = job.state | ({"scheduler": LambdaLR(job.optimizer, lambda step: 1 - step / 10)} if decay else {})
        assert rank.restore(state, tmp_path / "checkpoint-2").step == 2
        assert_same(job.whole(), expected["whole"])
        assert job.train(*NEXT_STEPS) == pytest.approx(expected["losses"], rel=1e-5)
        assert not decay or (state["scheduler"].last_epoch, job.optimizer.param_groups[0]["weight_decay"]) == (2, decay)

    for size, layout in layouts:
        cpu_ranks(size, scenario, layout)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sharded_safetensors_with_an_index_as_editors_save_it(tmp_path, encoding):
    model = llama(0)
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    index = tmp_path / "model.safetensors.index.json"
    assert len(set(json.loads(index.read_text())["weight_map"].values())) > 2
    index.write_text(index.read_text(), encoding, newline="\r\n")
    expected = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    for path in (tmp_path, index):
        assert_same(load(path)["model"], expected)


def test_safetensors_restore_into_fsdp(cpu_ranks, tmp_path):
    from safetensors.torch import save_model

    model = plain_job().model
    save_model(model, tmp_path / "weights")

    def scenario(rank, layout):
        job = zoo.build(rank, layout, seed=7, model=originals.Net)
        rank.restore({"model": job.model}, tmp_path / "weights")
        assert_same(job.whole(), zoo.whole(model))

    for size, layout in LAYOUTS:
        cpu_ranks(size, scenario, layout)


def test_a_run_starts_from_a_foreign_checkpoint_on_s3_and_remembers_one_that_it_went_on_from(
    cpu_ranks, s3_url, s3_server, tmp_path
):
    shutil.copytree(FIXTURES / "zero3", tmp_path / "zero3")
    shutil.copy(FIXTURES / "lightning/last.ckpt", tmp_path)
    s3fs.S3FileSystem(**s3_server.options, skip_instance_cache=True).put(f"{tmp_path}/", f"{s3_url}/", recursive=True)

    def scenario(rank):
        def connect(**options):
            return Checkpointer(f"{s3_url}/run", job.state, storage_options=s3_server.options, **options)

        job = zoo.build(rank, "fsdp2", seed=7, model=originals.Net)
        with connect(init_from=f"{s3_url}/zero3") as ckpt:
            assert ckpt.restore().step == 2
            assert_same(job.whole(), torch.load(FIXTURES / "zero3/expected.pt")["whole"])
            ckpt.restore(Source(f"{s3_url}/last.ckpt", rename={"net": ""}, start_step=50))
        job.train(1)
        with connect() as ckpt:
            assert ckpt.restore().step == 50
            assert_same(job.whole(), torch.load(FIXTURES / "lightning/expected.pt")["whole"])

    cpu_ranks(2, scenario)
