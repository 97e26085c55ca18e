"""A small language model under Hugging Face's Trainer."""

import math
import os
import shutil
from pathlib import Path

import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from ckpt_service import Rollback
from tests.support.frameworks import record
from tests.support.waiting import until

SAMPLES = 44


class After(TrainerCallback):
    """Calls functions at the start of the step after the one that each is listed under."""

    def __init__(self, actions):
        self._actions = dict(actions)

    def on_step_begin(self, args, state, control, **_):
        self._actions.pop(state.global_step, lambda: None)()


class Spoiling(TrainerCallback):
    """Scales a weight after a step, once. When the job has gone back, it leaves in `copy` what a crash would."""

    def __init__(self, step, factor=math.nan, copy=None):
        self._step = step
        self._factor = factor
        self._copy = copy
        self._furthest = -1

    def on_step_begin(self, args, state, control, **_):
        has_gone_back = state.global_step <= self._furthest
        if has_gone_back and state.is_world_process_zero and self._copy and not self._copy.exists():
            shutil.copytree(f"{args.output_dir}/ckpt-service", self._copy / "ckpt-service")
        self._furthest = max(self._furthest, state.global_step)

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self._step:
            self._step = None
            model.transformer.ln_f.weight.data.mul_(self._factor)


def build(kind, folder, actions=(), lora=False, callbacks=(), options=None, seed=0, **arguments):
    """The trainer's `batches` lists the step, the samples and the loss of each of this rank's batches."""

    class Recording(kind):
        def training_step(self, model, inputs, *args):
            samples, loss = inputs["input_ids"][:, 0].tolist(), super().training_step(model, inputs, *args)
            self.batches.append([self.state.global_step + 1, samples, loss.item()])
            return loss

    torch.manual_seed(0)
    words = torch.randint(SAMPLES, (SAMPLES, 8))
    words[:, 0] = torch.arange(SAMPLES)
    data = [{"input_ids": row, "labels": row} for row in words]
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=SAMPLES, n_positions=8, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    defaults |= {"learning_rate": 1e-2, "save_steps": 3, "logging_steps": 2, "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(str(folder), **defaults | arguments)
    datasets = {"train_dataset": data, "eval_dataset": data[:4]}
    trainer = Recording(model, arguments, **datasets, callbacks=[After(actions), *callbacks], **options or {})
    trainer.batches = []
    return trainer


def shard_on_cpus():
    """Accelerate takes up FSDP only on an accelerator, though it runs on CPUs as well."""
    build_state = AcceleratorState.__init__

    def build_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        build_state(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().device = state.device = torch.device("cpu")  # FSDP1 takes "cpu:0" for another device

    AcceleratorState.__init__ = build_with_fsdp


def main(folder, stock=False, kill_after=None, signal=9, nan_at=None, **arguments):
    from ckpt_service.integrations.transformers import Trainer

    def kill():
        trainer._rank.settle()
        record(folder, trainer.batches)
        trainer.accelerator.wait_for_everyone()
        os.kill(os.getpid(), signal)
        until(lambda: trainer._rank._rank._boundaries._commands)  # the ranks have agreed to stop

    if arguments.get("fsdp") and arguments.get("use_cpu", True):
        shard_on_cpus()
    if not arguments.get("use_cpu", True):  # ranks share one GPU by posing as separate hosts
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ.get('RANK')}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if nan_at:
        arguments["callbacks"] = [Spoiling(nan_at, copy=Path(folder, "crashed"))]
        arguments["options"] = {"checkpoint_options": {"rollback": Rollback(metric="loss")}}
    trainer = build(transformers.Trainer if stock else Trainer, folder, {kill_after: kill}, **arguments)
    trainer.train(resume_from_checkpoint=not stock)
    record(folder, trainer.batches)
