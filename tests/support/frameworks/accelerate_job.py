"""A small regression in a loop with Accelerate."""

import os
from contextlib import nullcontext

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader

from ckpt_service import Schedule
from ckpt_service.integrations.accelerate import checkpointer
from tests.support.frameworks import record

SAMPLES = 48


class Tally:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def main(folder, stock=False, kill_after=None, seed=0):
    """Returns the step, the samples, the loss and a registered count for each of this rank's batches."""
    torch.manual_seed(seed)
    loading = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=3)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=loading)
    model = nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.2), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts = (
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
        DataLoader(range(SAMPLES), 2, True),
    )
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, *parts)
    accelerator.register_for_checkpointing(tally := Tally())
    state, batches = {"step": 0}, []
    with nullcontext() if stock else checkpointer(accelerator, f"{folder}/run", state, schedule=Schedule(2)) as ckpt:
        assert stock or ckpt.restore().step == state["step"]
        while loader.iteration < 3:
            for samples in loader:
                with accelerator.accumulate(model):
                    loss = (model(samples[:, None] / SAMPLES) - samples[:, None].sin()).square().mean()
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                tally.count += 1
                batches.append([state["step"] + 1, samples.tolist(), loss.item(), tally.count])
                state["step"] += accelerator.sync_gradients
                if accelerator.sync_gradients and not stock:
                    ckpt.step(state["step"])
                    if state["step"] == kill_after:
                        ckpt._rank.saver.settle()
                        record(folder, batches)
                        accelerator.wait_for_everyone()
                        os.kill(os.getpid(), 9)
    record(folder, batches)
    return batches
