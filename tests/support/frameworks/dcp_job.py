"""A loop that is written for DCP, with one import changed."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from tests.support.frameworks import record


def main(folder, stock=False, kill_after=None, seed=0):
    if stock:
        from torch.distributed import checkpoint as dcp
    else:
        from ckpt_service.integrations import dcp

    torch.manual_seed(seed)
    model, rank = nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.3), nn.Linear(9, 1)), int(os.environ.get("RANK", 0))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, data = torch.optim.AdamW(model.parameters(), 0.01), torch.arange(80.0).view(20, 4).sin()
    torch.manual_seed(seed + rank)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step, f"random_{rank}": torch.get_rng_state()}

    saved, batches, future = state(0), [], None
    if steps := sorted(Path(folder).glob("step-*")):
        dcp.load(saved, checkpoint_id=steps[-1])
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        torch.set_rng_state(saved[f"random_{rank}"])
    for step in range(saved["step"] + 1, 10):
        for samples in torch.randperm(20)[:6].view(2, 3):
            (loss := model(data[samples]).square().mean()).backward()
            batches.append([step, samples.tolist(), loss.item()])
        optimizer.step()
        optimizer.zero_grad()
        if future:
            future.result()
        record(folder, batches)
        if step == kill_after:
            dist.barrier() if dist.is_initialized() else None
            os.kill(os.getpid(), 9)
        if step % 2 == 0:
            future = dcp.async_save(state(step), checkpoint_id=Path(folder, f"step-{step}"))
            future.result() if stock else None  # its thread's collectives would mix with those of training
    dist.destroy_process_group() if dist.is_initialized() else None
