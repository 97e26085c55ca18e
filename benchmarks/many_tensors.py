"""The time inside `save` for a state of 30,000 small tensors: python benchmarks/many_tensors.py

A quarter are parameters, and the rest their AdamW state. The peer is the call of `dcp.async_save`.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lost_time import quiet_collector
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

sys.path.insert(0, str(Path(__file__).parents[1]))
from ckpt_service import Checkpointer, Keep, load
from tests.support.ports import free_port

LAYERS = 3750
SAVES = 7


def measure(name, model, folder):
    parameters = list(model.parameters())
    # In groups, since DTensor takes many minutes to plan one call with all of them.
    groups = [{"params": parameters[at : at + 50]} for at in range(0, len(parameters), 50)]
    optimizer = torch.optim.AdamW(groups, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    calls_ms = []
    with Checkpointer(f"{folder}/{name}", {"model": model, "optimizer": optimizer}, keep=Keep(last=1)) as ckpt:
        for step in range(SAVES + 1):
            optimizer.step()
            quiet_collector()
            began = time.perf_counter()
            pending = ckpt.save(step)
            calls_ms.append(1000 * (time.perf_counter() - began))
            path = pending.wait().path
    saved = load(path, only=["model"])["model"]
    if not all(
        torch.equal(saved[key], getattr(one, "_local_tensor", one).cpu()) for key, one in model.named_parameters()
    ):
        raise SystemExit("other values were loaded than were saved")
    print(json.dumps({"name": name, "first_ms": calls_ms[0], "call_ms": statistics.median(calls_ms[1:])}), flush=True)
    return optimizer


def main():
    if torch.cuda.is_available():
        device = "cuda"
        backend = "cpu:gloo,cuda:nccl"
    else:
        device = "cpu"
        backend = "gloo"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    dist.init_process_group(backend, rank=0, world_size=1)
    plain, sharded = (nn.Sequential(*(nn.Linear(128, 128, device=device) for _ in range(LAYERS))) for _ in range(2))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        state = dict(enumerate(get_state_dict(plain, measure("plain", plain, folder))))
        measure("FSDP2", fully_shard(sharded), folder)
        began = time.perf_counter()
        pending = dcp.async_save(state, checkpoint_id=f"{folder}/dcp")
        print(json.dumps({"name": "DCP, plain", "call_ms": 1000 * (time.perf_counter() - began)}), flush=True)
        pending.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
