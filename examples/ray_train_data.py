"""Ray Train with Ray Data. Each sample is used once in an epoch, through failures and changes of size.

    python examples/ray_train_data.py runs/ray --workers 2 --min-workers 1

Kill a worker or take a node away while it runs, or interrupt it and start it again with other `--workers`.
The lines marked "ours" are all that differs from a loop with no checkpoints.
"""

import argparse
import os

import numpy as np
import ray
import torch
import torch.distributed as dist
from ray.train import CheckpointConfig, DataConfig, DatasetCheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch import nn

from ckpt_service import Schedule, load, ray_train


def add_features(batch):
    inputs = np.sin(batch["id"][:, None] * np.arange(1, 17)).astype(np.float32)
    return {"id": batch["id"], "inputs": inputs, "target": inputs.mean(1, keepdims=True)}


def train_step(model, optimizer, batch):
    loss = (model(batch["inputs"]) - batch["target"]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def loop(config):
    model = prepare_model(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    times_seen = torch.zeros(config["rows"], dtype=torch.int64, device=get_device())  # only to show the result
    shard = ray_train.dataset_shard("train")  # ours
    state = {"model": model, "optimizer": optimizer, "data": shard, "times_seen": times_seen}  # ours
    with ray_train.checkpointer(state, schedule=Schedule(every_steps=20, memory_every_steps=5)) as ckpt:  # ours
        step = ckpt.restore().step  # ours
        while shard.epoch < config["epochs"]:  # ours
            for batch in shard.iter_torch_batches(batch_size=32, local_shuffle_buffer_size=256):
                loss = train_step(model, optimizer, batch)
                counts = torch.bincount(batch["id"], minlength=config["rows"])
                dist.all_reduce(counts)
                times_seen += counts
                step = ckpt.step(step + 1, {"loss": loss})  # ours
        ckpt.save(step)  # ours


def fit(storage_path, scaling, rows, epochs):
    dataset = ray.data.range(rows, override_num_blocks=16).randomize_block_order().map_batches(add_features)
    ids = DataConfig(dataset_checkpoint_configs={"train": DatasetCheckpointConfig(id_column="id")})  # ours
    run_config = RunConfig(
        name="samples",
        storage_path=storage_path if "://" in storage_path else os.path.abspath(storage_path),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
        failure_config=FailureConfig(max_failures=5),
    )
    trainer = TorchTrainer(
        loop,
        train_loop_config={"rows": rows, "epochs": epochs},
        datasets={"train": dataset},
        dataset_config=ids,
        scaling_config=scaling,
        run_config=run_config,
    )
    return trainer.fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storage_path", help="a folder, or s3://bucket/name")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--min-workers", type=int, help="go on with as few as this when nodes are lost")
    parser.add_argument("--rows", type=int, default=100_001)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    if not os.environ.get("RAY_ADDRESS"):
        ray.init(num_cpus=max(os.cpu_count(), args.workers + 2))  # Ray Data needs CPUs that the workers leave
    workers = (args.min_workers, args.workers) if args.min_workers else args.workers
    result = fit(args.storage_path, ScalingConfig(num_workers=workers, use_gpu=args.gpu), args.rows, args.epochs)
    if result.checkpoint:
        times = load(result.checkpoint)["times_seen"]
        print(f"{result.metrics}; each sample was seen from {times.min()} to {times.max()} times")
