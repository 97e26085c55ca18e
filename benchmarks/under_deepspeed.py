"""Training time lost to a checkpoint of a DeepSpeed engine, and the time of a restore, beside the engine's own.

    python benchmarks/under_deepspeed.py

The Llama trains in bfloat16 on one rank, and each save goes to a RAM disk. Our restore is compared with what was saved.
"""

import argparse
import gc
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import deepspeed
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import lost_time
from compare import report
from contenders import Ours
from workload import Workload, llama

from tests.support.ports import free_port

ON_GPU = torch.cuda.is_available()


class Engine(Workload):
    def __init__(self, stage, layers, width, batch):
        self.name = "llama"
        self.on_gpu = ON_GPU
        self.device = torch.device("cuda" if ON_GPU else "cpu")
        with self.device:
            self.model = llama(layers, width)
        config = {"train_micro_batch_size_per_gpu": batch, "gradient_clipping": 1.0, "bf16": {"enabled": True}}
        config["zero_optimization"] = {"stage": stage}
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.engine, *_ = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)
        self.state = {"model": self.engine}
        self.use(batch)
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors())
        self._remembered = [torch.empty_like(tensor) for tensor in self.tensors()]

    def tensors(self):
        """The masters and both moments."""
        states = self.engine.basic_optimizer.state.items()
        return [one.detach() for master, state in states for one in (master, state["exp_avg"], state["exp_avg_sq"])]

    def step(self, before_update=None):
        loss = self.engine(self.batch, labels=self.batch).loss
        self.engine.backward(loss)
        self.engine.step()
        return loss.item()


def with_ours(workload, folder, pairs):
    ours = Ours(workload, f"{folder}/ours")
    lost_time.save_window(workload, ours)
    figures = lost_time.series(workload, ours, pairs)
    figures["restore_s"] = workload.restored_s(ours.ckpt.restore)
    ours.ckpt.close()
    shutil.rmtree(f"{folder}/ours")
    return figures


def with_its_own(workload, folder, pairs):
    """It stops the training until it is done, so a window is one step."""
    lost = []
    for _ in range(pairs):
        shutil.rmtree(f"{folder}/own", ignore_errors=True)
        control_s = workload.timed(1)
        began = time.perf_counter()
        workload.engine.save_checkpoint(f"{folder}/own")
        lost.append(1000 * (time.perf_counter() - began + workload.timed(1) - control_s))
    mean, interval = lost_time.mean_and_interval(lost)
    began = time.perf_counter()
    workload.engine.load_checkpoint(f"{folder}/own")
    figures = {"pairs": pairs, "lost_ms": mean, "interval_ms": interval, "median_ms": statistics.median(lost)}
    return figures | {"restore_s": time.perf_counter() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=6)
    if not ON_GPU:
        parser.set_defaults(layers=2, width=128, batch=1, pairs=2)
    args = parser.parse_args()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    deepspeed.init_distributed("nccl" if ON_GPU else "gloo", auto_mpi_discovery=False)
    for stage in args.stages:
        workload = Engine(stage, args.layers, args.width, args.batch)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            report(
                f"ZeRO {stage}", "ckpt-service", {"bytes": workload.nbytes} | with_ours(workload, folder, args.pairs)
            )
            report(f"ZeRO {stage}", "save_checkpoint", with_its_own(workload, folder, 2))
        workload.engine.destroy()
        del workload
        gc.unfreeze()
        gc.collect()


if __name__ == "__main__":
    main()
