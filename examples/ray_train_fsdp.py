"""FSDP2 under Ray Train, which restarts the loop after a failure.

    python examples/ray_train_fsdp.py runs/ray --workers 2 --steps 100
    ckpt-service status runs/ray/regression/ckpt-service      # from another terminal

The lines marked "ours" are all that differs from a loop with no checkpoints.
"""

import argparse
import os

import torch
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckpt_service import Schedule, load, ray_train


def loop(config):
    device = get_device()
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    fully_shard(model, mesh=torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state, schedule = {"model": model, "optimizer": optimizer}, Schedule(every_steps=20, memory_every_steps=5)
    with ray_train.checkpointer(state, schedule=schedule) as ckpt:  # ours
        step = ckpt.restore().step  # ours
        while step < config["steps"] and not ckpt.should_stop:
            inputs = torch.randn(32, 16, device=device)
            loss = (model(inputs) - inputs.mean(1, keepdim=True).sin()).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step = ckpt.step(step + 1, {"loss": loss})  # ours


def fit(storage_path, workers, steps, use_gpu=False):
    run_config = RunConfig(
        name="regression",
        storage_path=storage_path if "://" in storage_path else os.path.abspath(storage_path),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
        failure_config=FailureConfig(max_failures=3),
    )
    scaling = ScalingConfig(num_workers=workers, use_gpu=use_gpu)
    return TorchTrainer(loop, train_loop_config={"steps": steps}, scaling_config=scaling, run_config=run_config).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storage_path", help="a folder, or s3://bucket/name")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100, help="train until this step; checkpoints are 20 apart")
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    result = fit(args.storage_path, args.workers, args.steps, args.gpu)
    if result.checkpoint:
        print(f"{result.metrics}; the last checkpoint has {', '.join(load(result.checkpoint)['model'])}")
