"""Jobs under Lightning, from the options of its Trainer, its hooks and its callbacks."""

import functools

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks as built_in
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from ckpt_service import Schedule
from ckpt_service.integrations.lightning import CheckpointCallback
from tests.support.table import data


class Task(lightning.LightningModule):
    has_norm = False

    def __init__(self):
        super().__init__()
        network = data.network(self.has_norm)
        self.backbone = network[:-1]
        self.head = network[-1]

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        parts = [batch] if "x" in batch else batch.values()
        return sum(data.loss_of(self, part["x"]) for part in parts if part)

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("train", loss, on_step=True, on_epoch=True, batch_size=index + 1)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch), batch_size=4)

    def optimizer(self):
        return torch.optim.Adam([one for one in self.parameters() if one.requires_grad], 0.02)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Normed(Task):
    has_norm = True


class OneCycle(Task):
    def configure_optimizers(self):
        optimizer = self.optimizer()
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def plateau(monitor, interval="epoch", frequency=1, base=Task):
    class Plateau(base):
        def configure_optimizers(self):
            optimizer = self.optimizer()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            config = {"scheduler": scheduler, "monitor": monitor, "interval": interval, "frequency": frequency}
            return {"optimizer": optimizer, "lr_scheduler": config}

    return Plateau


class Measured(Task):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses = torchmetrics.CatMetric()

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.error(self(batch["x"])[:, 0], batch["x"].sum(1))
        self.losses.update(loss.detach())
        self.log("error", self.error, on_step=False, on_epoch=True)
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def on_train_epoch_end(self):
        self.log("spread", self.losses.compute().std(correction=0))
        self.losses.reset()


class EachEpoch(Task):
    """Sets, draws and changes things as an epoch starts, and keeps a count in the checkpoint."""

    weight = 1.0
    starts = 0

    def on_train_epoch_start(self):
        self.weight = 1.0 + self.current_epoch
        self.starts += 1
        self.head.bias.data.add_(torch.rand(1, device=self.device))

    def on_train_epoch_end(self):
        self.head.weight.data.mul_(0.9)

    def loss(self, batch):
        return super().loss(batch) * self.weight + self.starts * self.head.bias.sum()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["starts"] = self.starts

    def on_load_checkpoint(self, checkpoint):
        self.starts = checkpoint["starts"]


class Freezing(Normed):
    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.backbone.eval().requires_grad_(False)


class Thawing(Task):
    def on_train_start(self):
        self.backbone.requires_grad_(False)
        self.head.bias.data.fill_(0.3)

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.backbone.requires_grad_(True)


class NewOptimizer(Task):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)


class ShortEpochs(Task):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 3 else None


class Iterating(Task):
    def training_step(self, dataloader_iter):
        batches = [next(dataloader_iter)[0] for _ in range(2)]
        return sum(map(self.loss, batches))


class Manual(Task):
    """Accumulates two batches, and steps its scheduler itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


class Adversarial(Manual):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(1, 1)

    def training_step(self, batch, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(sign * self.critic(self(batch["x"] + torch.randn_like(batch["x"]))).tanh().mean())
                optimizer.step()

    def configure_optimizers(self):
        first = torch.optim.Adam([*self.backbone.parameters(), *self.head.parameters()], 0.02)
        return [first, torch.optim.RMSprop(self.critic.parameters())], [lr_scheduler.ExponentialLR(first, 0.9)]


class Split(lightning.LightningDataModule):
    """Draws its part of the data once, and keeps that in its state."""

    def __init__(self):
        super().__init__()
        self.first = int(torch.randint(100, ()))

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]

    def train_dataloader(self):
        return DataLoader(data.Rows(first=self.first), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(data.Rows(4, first=self.first + 50), 4)


class Curriculum(Split):
    """Each loader depends on the epoch, on a draw and on the loaders before it."""

    def train_dataloader(self):
        self.first += 1
        first = self.first + self.trainer.current_epoch + int(torch.randint(9, ()))
        return DataLoader(data.Rows(first=first), 4, shuffle=True)


def fit(life, task, given, callbacks, saves_steps, **arguments):
    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            life.reach(trainer.global_step)
            if not (isinstance(module, ShortEpochs) and index == 3):
                life.note(trainer.global_step, None if isinstance(module, Iterating) else batch, trainer.optimizers)

        def on_train_end(self, trainer, module):
            life.reach(trainer.global_step)

    life.seed()
    if life.ranks > 1:
        lightning.seed_everything(life.seed_number)  # which its distributed sampler goes by
    own = [] if life.is_stock else [CheckpointCallback(life.url, schedule=Schedule(1) if saves_steps else None)]
    defaults = {"max_epochs": 2, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"accelerator": life.device, "devices": life.ranks, "enable_checkpointing": bool(own)}
    if arguments.get("logger"):
        arguments["logger"] = CSVLogger(life.folder)
    if life.ranks > 1:
        defaults["strategy"] = "ddp_find_unused_parameters_true"
    module = task()
    trainer = lightning.Trainer(callbacks=[Watch(), *callbacks(), *own], **defaults | arguments)
    trainer.fit(module, **given())
    life.weights = module.state_dict()
    life.ending = {
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
    }


def loader(rows=data.Rows, size=4, kind=DataLoader, **options):
    def make():
        dataset = rows()
        is_shuffled = isinstance(dataset, data.Rows) and "sampler" not in options
        made = {name: item(dataset) if name in ("sampler", "generator") else item for name, item in options.items()}
        return kind(dataset, size, shuffle=is_shuffled, **made)

    return make


def combined(mode, short=lambda: data.Rows(6, first=50), long=data.Augmented):
    return lambda: CombinedLoader({"long": loader(long)(), "short": loader(short)()}, mode)


class Batches:
    """No DataLoader."""

    def __iter__(self):
        return (default_collate([data.sample(at) for at in part.tolist()]) for part in torch.randperm(16).split(4))


def job(task=Task, train=None, validate=None, datamodule=None, callbacks=list, **arguments):
    def given():
        if datamodule:
            return {"datamodule": datamodule()}
        return {"train_dataloaders": (train or loader())(), "val_dataloaders": (validate or loader(size=8))()}

    return functools.partial(fit, task=task, given=given, callbacks=callbacks, **arguments)


_PERSISTENT = {"num_workers": 2, "persistent_workers": True}

_JOBS = {
    "plain": job(),
    "accumulation": job(train=loader(size=2), accumulate_grad_batches=3, gradient_clip_val=0.5),
    "max_steps": job(max_steps=7, max_epochs=-1),
    "bf16": job(precision="bf16-mixed"),
    "fp16": job(precision="16-mixed"),
    "a limit on batches": job(limit_train_batches=3, limit_val_batches=1, max_epochs=3),
    "overfit_batches": job(overfit_batches=3),
    "validates within epochs": job(plateau("val"), val_check_interval=3),
    "validates across epochs": job(val_check_interval=3, check_val_every_n_epoch=None),
    "validates every second epoch": job(plateau("val", frequency=2), check_val_every_n_epoch=2, max_epochs=4),
    "a logger and a progress bar": job(
        logger=True, log_every_n_steps=2, enable_progress_bar=True, callbacks=lambda: [built_in.LearningRateMonitor()]
    ),
    "augmentation": job(train=loader(data.Augmented)),
    "a loader's own generator": job(train=loader(generator=lambda _: torch.Generator().manual_seed(5))),
    "a dataset's own generator": job(train=loader(data.Jittered), validate=loader(data.Jittered)),
    "weighted samples": job(train=loader(sampler=lambda rows: WeightedRandomSampler(range(1, 16), 15))),
    "augmentation in workers": job(train=loader(data.Augmented, num_workers=2)),
    "persistent workers": job(
        train=loader(data.Augmented, **_PERSISTENT),
        validate=loader(data.Augmented, **_PERSISTENT),
        num_sanity_val_steps=0,
    ),
    "persistent workers and a limit": job(train=loader(data.Augmented, 2, **_PERSISTENT), limit_train_batches=3),
    "a stateful loader": job(train=loader(data.Augmented, kind=StatefulDataLoader)),
    "a stateful loader with workers": job(train=loader(data.Augmented, kind=StatefulDataLoader, num_workers=2)),
    "a stateful loader with persistent workers": job(
        train=loader(data.Augmented, kind=StatefulDataLoader, num_workers=2, persistent_workers=True)
    ),
    "a stateful loader with rare snapshots": job(
        train=loader(data.Jittered, kind=StatefulDataLoader, num_workers=2, snapshot_every_n_steps=3)
    ),
    "a stateful loader with torch's sampler": job(train=loader(kind=StatefulDataLoader, sampler=RandomSampler)),
    "a stateful loader with a sampler of its own": job(train=loader(kind=StatefulDataLoader, sampler=data.Shuffler)),
    "a stateful loader with that and workers": job(
        train=loader(kind=StatefulDataLoader, sampler=data.Shuffler, num_workers=1)
    ),
    "a sampler of its own": job(train=loader(sampler=data.Shuffler)),
    "a stateful stream": job(train=loader(data.StatefulStream, kind=StatefulDataLoader)),
    "a stream": job(train=loader(lambda: data.Stream(data.by_torch))),
    "a stream with a length": job(train=loader(lambda: data.SizedStream(data.by_python))),
    "a stream that counts": job(train=loader(data.CountingStream), val_check_interval=3),
    "a stream in persistent workers": job(train=loader(lambda: data.Stream(data.by_python), **_PERSISTENT)),
    "any iterable": job(train=Batches),
    "a short loader is cycled": job(train=combined("max_size_cycle")),
    "a short stream is cycled": job(
        train=combined("max_size_cycle", lambda: data.Stream(data.by_torch, 9), data.Stream)
    ),
    "a short loader runs out": job(train=combined("max_size")),
    "a short loader ends the epoch": job(train=combined("min_size"), max_epochs=4),
    "a data module": job(datamodule=Split),
    "loaders that are made anew": job(datamodule=Curriculum, reload_dataloaders_every_n_epochs=2, max_epochs=4),
    "estimated_stepping_batches": job(OneCycle),
    "estimated_stepping_batches and a data module": job(OneCycle, datamodule=Split),
    "a plateau in validation": job(plateau("val"), max_epochs=3),
    "a plateau in the epoch's mean": job(plateau("train_epoch"), max_epochs=3),
    "a plateau by steps": job(plateau("train_step", "step")),
    "torchmetrics": job(plateau("error", base=Measured)),
    "hooks for each epoch": job(EachEpoch),
    "a module that freezes a part": job(Freezing),
    "a module that thaws a part": job(Thawing),
    "an optimizer that is made anew": job(NewOptimizer, max_epochs=3),
    "epochs that the module ends": job(ShortEpochs),
    "dataloader_iter": job(Iterating, loader(size=2)),
    "manual optimization": job(Manual, loader(size=2)),
    "two optimizers": job(Adversarial),
    "EarlyStopping": job(callbacks=lambda: [built_in.EarlyStopping("val", 100, 1)], max_epochs=5),
    "EarlyStopping within an epoch": job(
        callbacks=lambda: [built_in.EarlyStopping("val", 100, 2)], val_check_interval=2, max_epochs=5
    ),
    "EarlyStopping before min_epochs": job(
        callbacks=lambda: [built_in.EarlyStopping("train_epoch", 100, 1)], min_epochs=3, max_epochs=5
    ),
    "GradientAccumulationScheduler": job(
        train=loader(size=2), callbacks=lambda: [built_in.GradientAccumulationScheduler({0: 2, 1: 3})]
    ),
    "BackboneFinetuning": job(Normed, callbacks=lambda: [built_in.BackboneFinetuning(1, train_bn=False)], max_epochs=3),
    "WeightAveraging": job(Normed, callbacks=lambda: [built_in.WeightAveraging()]),
    "EMAWeightAveraging": job(callbacks=lambda: [built_in.EMAWeightAveraging(decay=0.5, update_every_n_steps=2)]),
    "StochasticWeightAveraging": job(callbacks=lambda: [built_in.StochasticWeightAveraging(0.01, 2, 2)], max_epochs=4),
    "StochasticWeightAveraging with a norm": job(
        Normed, callbacks=lambda: [built_in.StochasticWeightAveraging(0.01, 2, 2)], max_epochs=3
    ),
    "Timer": job(max_time="00:01:00:00"),
}

JOBS = {
    f"{name}, saved by {unit}": functools.partial(one, saves_steps=unit == "steps")
    for name, one in _JOBS.items()
    for unit in ("steps", "epochs")
}
