"""A small regression under Lightning."""

import math
import os
import shutil
import threading
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

from ckpt_service import Rollback, Schedule, list_checkpoints
from ckpt_service.integrations.lightning import CheckpointCallback
from tests.support.frameworks import record
from tests.support.waiting import until

SAMPLES = 44


class Task(lightning.LightningModule):
    """`batches` lists the step, the samples and the loss of each of this rank's. `actions` are called by step."""

    def __init__(self, actions=(), seed=0, width=16):
        super().__init__()
        self.save_hyperparameters({"anything": threading.Lock})
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(1, width), nn.Dropout(0.2), nn.Linear(width, width), nn.Linear(width, 1))
        self.actions, self.batches, self.seen = dict(actions), [], 0

    def forward(self, samples):
        return (self.net(samples[:, None] / SAMPLES) - samples[:, None].sin()).square().mean()

    def training_step(self, samples, _):
        self.actions.pop(self.global_step, lambda: None)()
        self.seen += len(samples)
        self.batches.append([self.global_step + 1, samples.tolist(), (loss := self(samples)).item()])
        return loss

    def validation_step(self, samples, _):
        self.log("val_loss", self(samples), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=10)
        steady = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}
        return [optimizer], [steady, {"scheduler": plateau, "monitor": "val_loss"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class Spoiling(lightning.Callback):
    """Scales a weight after a step, once. When the job has gone back, it leaves in `copy` what a crash would."""

    def __init__(self, step, factor=math.nan, run=None, copy=None):
        self._step = step
        self._factor = factor
        self._run = run
        self._copy = copy
        self._furthest = 0

    def on_train_batch_start(self, trainer, *_):
        has_gone_back = trainer.global_step < self._furthest
        if has_gone_back and trainer.is_global_zero and self._copy and not self._copy.exists():
            shutil.copytree(self._run, self._copy)
        self._furthest = max(self._furthest, trainer.global_step)

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self._step:
            self._step = None
            module.net[-1].weight.data.mul_(self._factor)


class Sharded(Task):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class FSDPOnAnyDevice(FSDPStrategy):
    """Lightning lets only a subclass run on CPUs, where the stock one would name no device."""

    def _setup_model(self, model):
        policy = ModuleWrapPolicy({nn.Linear})
        return FullyShardedDataParallel(model, device_id=self.root_device, auto_wrap_policy=policy, **self.kwargs)


def fit(task, *callbacks, batch_size=2, ckpt_path=None, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    defaults = {"max_epochs": 3, "accumulate_grad_batches": 3, "enable_checkpointing": bool(callbacks)}
    trainer = lightning.Trainer(callbacks=list(callbacks), **quiet | defaults | arguments)
    trainer.fit(
        task,
        DataLoader(range(SAMPLES), batch_size, shuffle=True),
        DataLoader(range(4), 2),
        ckpt_path=ckpt_path,
        weights_only=False,
    )
    return trainer


def main(folder, strategy="auto", stock=False, kill_after=None, signal=9, seed=0, nan_at=None, **arguments):
    def kill():
        until(
            lambda: (
                signal != 9
                or (
                    list_checkpoints(f"{folder}/run")[-1:]
                    and list_checkpoints(f"{folder}/run")[-1].step == kill_after // 3 * 3
                )
            )
        )
        record(folder, task.batches)
        task.trainer.strategy.barrier()
        os.kill(os.getpid(), signal)
        time.sleep(1)

    task = (Sharded if strategy == "model_parallel" else Task)({kill_after: kill}, seed)
    made = {"model_parallel": ModelParallelStrategy(2, 1), "fsdp1": FSDPOnAnyDevice(state_dict_type="sharded")}
    strategy = made.get(strategy, strategy)
    callbacks = [] if stock else [CheckpointCallback(f"{folder}/run", schedule=Schedule(every_steps=3))]
    if nan_at:
        callbacks[0].options["rollback"] = Rollback(metric="loss")
        callbacks.append(Spoiling(nan_at, run=f"{folder}/run", copy=Path(folder, "crashed/run")))
    trainer = fit(task, *callbacks, strategy=strategy, devices=int(os.environ.get("WORLD_SIZE", 1)), **arguments)
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    record(folder, task.batches)
