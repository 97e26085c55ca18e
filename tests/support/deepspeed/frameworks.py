"""The frameworks' small jobs under DeepSpeed. Each returns this rank's batches, up to a crash if there is one."""

import os
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import torch

from ckpt_service import Schedule
from ckpt_service.integrations import plugin
from tests.support import local
from tests.support.deepspeed.engines import config_of
from tests.support.frameworks import Crash, crash


@contextmanager
def one_job():
    """The frameworks keep their settings in the environment and in singletons."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    try:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ))
            stack.enter_context(mock.patch.object(plugin, "default_transport", local._transport))
            if torch.distributed.get_backend() == "gloo":  # Accelerate would take each rank for a job of its own
                backend = "gloo", DistributedType.MULTI_CPU
                stack.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=backend))
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()


def build_trainer(rank, layout, folder, stock=False, config=(), **arguments):
    import transformers

    from ckpt_service.integrations.transformers import Trainer
    from tests.support.frameworks.trainer import build

    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    arguments = {"use_cpu": False, "optim": "adamw_torch", "dataloader_pin_memory": False} | arguments
    # Transformers allows no bf16 on a CPU that it has not been told of.
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        arguments |= {"deepspeed": config_of(layout, **automatic, **dict(config)), "bf16": "bf16" in layout}
        return build(transformers.Trainer if stock else Trainer, folder, **arguments)


def under_trainer(rank, layout, folder, stock=False, crash_after=None, **arguments):
    with one_job():
        trainer = build_trainer(rank, layout, folder, stock, actions={crash_after: crash}, **arguments)
        with suppress(Crash):
            trainer.train(resume_from_checkpoint=not stock)
        return trainer.batches


def under_accelerate(rank, layout, folder, stock=False, crash_after=None, seed=0):
    from accelerate import Accelerator, DeepSpeedPlugin

    from ckpt_service.integrations.accelerate import checkpointer

    def train(ckpt):
        while loader.iteration < 3:
            for samples in loader:
                with accelerator.accumulate(model):
                    inputs = (samples[:, None] / 44).to(next(model.parameters()).dtype)
                    loss = (model(inputs) - samples[:, None].sin()).square().mean()
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                batches.append([state["step"] + 1, samples.tolist(), loss.item()])
                state["step"] += accelerator.sync_gradients
                if ckpt and accelerator.sync_gradients:
                    ckpt.step(state["step"])
                    ckpt._rank.saver.settle()
                    if state["step"] == crash_after:
                        crash()

    with one_job(), suppress(Crash):
        torch.manual_seed(seed)
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config_of(layout, gradient_accumulation_steps=3)))
        model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        parts = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), torch.utils.data.DataLoader(range(44), 2, True)
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, *parts)
        state = {"step": 0}
        batches = []
        if stock:
            train(None)
            return batches
        with checkpointer(accelerator, f"{folder}/ckpt-service", state, schedule=Schedule(3)) as ckpt:
            ckpt.restore()
            train(ckpt)
    return batches


def under_lightning(rank, layout, folder, stock=False, crash_after=None, seed=0, schedule=None):
    """An epoch has 11 batches, and a step 3."""
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    from ckpt_service.integrations.lightning import CheckpointCallback
    from tests.support.frameworks.lightning_job import Task, fit

    class OnAnyDevice(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment

        def setup_distributed(self):
            """The ranks have a process group already."""
            self.set_world_ranks()

        def init_deepspeed(self):
            with mock.patch.object(OnAnyDevice, "root_device", torch.device(rank.device.type, 0)):
                super().init_deepspeed()

    class WithOneScheduler(Task):
        def configure_optimizers(self):
            optimizers, schedulers = super().configure_optimizers()
            return optimizers, schedulers[:1]

        def forward(self, samples):
            inputs = (samples[:, None] / 44).to(self.net[0].weight.dtype)
            return (self.net(inputs) - samples[:, None].sin()).square().mean()

    def settle_and_crash():
        callbacks[0]._fit._rank.settle()
        crash()

    config = config_of(layout.replace("bf16", "fp32"), train_micro_batch_size_per_gpu=2)
    task = WithOneScheduler({crash_after: settle_and_crash}, seed)
    callbacks = [] if stock else [CheckpointCallback(f"{folder}/ckpt-service", schedule=schedule)]
    with one_job(), suppress(Crash):
        os.environ["GROUP_RANK"] = str(rank.number)
        strategy = OnAnyDevice(config=config, cluster_environment=TorchElasticEnvironment())
        precision = "bf16-true" if "bf16" in layout else "32-true"
        hardware = {"accelerator": rank.device.type, "devices": 1, "num_nodes": rank.size}
        fit(task, *callbacks, strategy=strategy, precision=precision, default_root_dir=folder, **hardware)
    return task.batches
