"""A user's script that trains a small language model under torchrun, and all that goes wrong around it.

bad_week.py FOLDER [--calm]. The run is FOLDER/run. At the end rank 0 writes its loss on held-out text to FOLDER/loss.
"""

import argparse
import ctypes
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from ckpt_service import Checkpointer, ElasticSampler, Rollback, Schedule
from ckpt_service.cli.commands.demo_task import BATCH, CONTEXT, Model

STEPS = 300
RATE = 4e-3
# These two are in the data, so they strike whenever their batch comes round.
NAN_BATCH = 50
SPIKE_BATCH = 140
# These strike once.
HANG_STEP = 170
KILL_STEP = 230


class Mishaps:
    def __init__(self, folder):
        self._folder = folder

    def before_update(self, step, batch, model, optimizer):
        rank = dist.get_rank()
        optimizer.param_groups[0]["lr"] = RATE * (50 if batch == SPIKE_BATCH else 1)
        if batch == NAN_BATCH and rank == 2:
            model.head.weight.grad.to_local().fill_(torch.nan)
        if batch == SPIKE_BATCH and rank == 0:  # the checkpoint that the spike should go back to has rotted
            for file in self._folder.glob("run/checkpoints/*-step-12?/rank-00001-*.data"):  # a save may be deferred
                file.write_bytes(file.read_bytes()[::-1])
        if (step, rank) == (HANG_STEP, 2) and self._is_first("hang"):
            wait_with_the_gil()
        if (step, rank) == (KILL_STEP, 1) and self._is_first("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    def _is_first(self, name):
        is_first = not (self._folder / name).exists()
        (self._folder / name).touch()
        return is_first


def wait_with_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(3600)


def loss_on(model, text):
    return nn.functional.nll_loss(model(text[:, :-1]).transpose(1, 2), text[:, 1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calm", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(Model(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode())).unfold(0, CONTEXT + 1, CONTEXT)
    is_held_out = torch.arange(len(text)) % 32 == 0
    samples = TensorDataset(text[~is_held_out])
    sampler = ElasticSampler(len(samples), batch_size=BATCH)
    batches = sampler.batches(DataLoader(samples, batch_sampler=sampler))
    mishaps = Mishaps(args.folder)

    with Checkpointer(
        args.folder / "run",
        {"model": model, "optimizer": optimizer, "sampler": sampler},
        schedule=Schedule(every_steps=20, memory_every_steps=1),
        rollback=Rollback(skip_data=["sampler"], metric="loss"),
        on_hang="exit",
    ) as ckpt:
        step = ckpt.restore().step
        while step < STEPS and not ckpt.should_stop:
            loss = loss_on(model, next(batches)[0])
            loss.backward()
            if not args.calm:
                mishaps.before_update(step + 1, sampler.state_dict()["position"] // BATCH, model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            step = ckpt.step(step + 1, {"loss": loss})
    with torch.no_grad():
        held_out_loss = loss_on(model, text[is_held_out]).item()
    if step == STEPS and dist.get_rank() == 0:
        (args.folder / "loss").write_text(str(held_out_loss))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
