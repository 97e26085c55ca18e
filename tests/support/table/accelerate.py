"""Jobs in a loop with Accelerate, from the settings of its loaders."""

import functools
from contextlib import nullcontext
from itertools import islice

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from ckpt_service import PerRank, Schedule
from ckpt_service.integrations.accelerate import checkpointer
from tests.support.table import data

STEPS = 9


def train(life, loader, accumulation=1, evaluates=None, loop="plain", precision="no", **loading):
    """`evaluates` is how many batches an evaluation takes."""
    life.seed()
    accelerator = Accelerator(
        cpu=life.device == "cpu",
        mixed_precision=precision,
        gradient_accumulation_steps=accumulation,
        dataloader_config=DataLoaderConfiguration(**loading),
    )
    model = data.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    held_out = DataLoader(data.Rows(first=100), 2, shuffle=True)
    loader = loader()
    is_shuffled = isinstance(loader.sampler, RandomSampler)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(model, optimizer, scheduler, loader, held_out)
    if life.is_stock and loader.use_stateful_dataloader and loader.num_workers and is_shuffled:
        loader.load_state_dict({})  # the one difference: the order that it has drawn in `prepare` is given up
    state = {"evaluated": PerRank([])}

    def evaluate():
        for batch in islice(loader if loop == "evaluates on its own data" else held_out, evaluates):
            state["evaluated"].value.append(batch["index"].tolist())

    saving = nullcontext() if life.is_stock else checkpointer(accelerator, life.url, state, schedule=Schedule(1))
    with saving as ckpt:
        step = ckpt.restore().step if ckpt else 0
        first_step = step
        while step < STEPS:
            batches = loader
            if loop == "sets the epoch":
                loader.set_epoch(10 + step // len(loader))
            if loop == "skips by itself" and step == first_step and step % len(loader):
                batches = accelerator.skip_first_batches(loader, step % len(loader))
            for batch in batches:
                life.reach(step)
                life.note(step, batch, [optimizer])
                with accelerator.accumulate(model):
                    accelerator.backward(data.loss_of(model, batch["x"]))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if not accelerator.sync_gradients:
                    continue
                step += 1
                if evaluates and step % 2 == 0:
                    evaluate()
                if ckpt:
                    ckpt.step(step)
                if step == STEPS:
                    break
        life.reach(step)
    life.weights = model.state_dict()
    life.ending = {"step": step, "evaluated": state["evaluated"].value}


def job(rows=data.Rows, size=4, shuffle=True, workers=0, persistent=False, sampler=None, **options):
    def loader():
        dataset = rows()
        if sampler:
            return DataLoader(dataset, **sampler(dataset))
        is_shuffled = shuffle and not isinstance(dataset, IterableDataset)
        return DataLoader(dataset, size, is_shuffled, num_workers=workers, persistent_workers=persistent)

    return functools.partial(train, loader=loader, **options)


def weighted(rows):
    return {"batch_size": 4, "sampler": WeightedRandomSampler(range(1, len(rows) + 1), len(rows))}


def batched(rows):
    sampler = RandomSampler(rows, generator=torch.Generator().manual_seed(3))
    return {"batch_sampler": BatchSampler(sampler, 4, drop_last=True)}


_SEEDABLE = {"use_seedable_sampler": True}
_STATEFUL = {"use_stateful_dataloader": True}

JOBS = {
    "plain": job(),
    "in order": job(shuffle=False),
    "seedable": job(**_SEEDABLE),
    "stateful": job(**_STATEFUL),
    "stateful and seedable": job(**_STATEFUL, **_SEEDABLE, data_seed=3),
    "stateful with workers": job(data.Augmented, **_STATEFUL, **_SEEDABLE, workers=2),
    "stateful with workers, in order": job(data.Augmented, **_STATEFUL, shuffle=False, workers=2),
    "stateful with persistent workers": job(data.Augmented, **_STATEFUL, **_SEEDABLE, workers=2, persistent=True),
    "stateful with workers, not seedable": job(**_STATEFUL, workers=2),
    "stateful with augmentation": job(data.Augmented, **_STATEFUL, **_SEEDABLE),
    "a stateful stream": job(data.StatefulStream, **_STATEFUL),
    "accumulation": job(size=2, accumulation=3),
    "fp16": job(precision="fp16"),
    "augmentation": job(data.Augmented),
    "datasets with generators": job(lambda: ConcatDataset([data.Jittered(), data.Jittered()]), size=8),
    "augmentation in workers": job(data.Augmented, workers=2),
    "persistent workers": job(data.Augmented, workers=2, persistent=True, **_SEEDABLE),
    "weighted samples": job(sampler=weighted),
    "a batch sampler with a generator": job(sampler=batched),
    "dispatched batches": job(data.Augmented, dispatch_batches=True),
    "split batches": job(split_batches=True),
    "a stream": job(lambda: data.Stream(data.by_torch)),
    "a stream that is not dispatched": job(lambda: data.Stream(data.by_python), dispatch_batches=False),
    "a stream in persistent workers": job(lambda: data.Stream(data.by_python), workers=2, persistent=True),
    "a whole evaluation": job(evaluates=99),
    "a part of an evaluation": job(evaluates=2),
    "a part of a stateful evaluation": job(evaluates=2, **_STATEFUL, **_SEEDABLE),
    "evaluates on its own data": job(evaluates=2, loop="evaluates on its own data"),
    "sets the epoch": job(loop="sets the epoch", **_SEEDABLE),
    "skips by itself": job(loop="skips by itself", **_SEEDABLE),
}
