"""The anonymous memory that each rank adds while it restores one large torch.save file into FSDP2.

    torchrun --nproc-per-node 4 benchmarks/foreign_memory.py FOLDER

The peer is what people do without a converter: torch.load on every rank, then set_model_state_dict.
"""

import argparse
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard

from ckpt_service import Checkpointer

WIDTH = 5000


def anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def measure(name, model, restore):
    for parameter in model.parameters():
        parameter.detach().fill_(-1)
    before = anonymous_bytes()
    peak = before
    over = threading.Event()

    def watch():
        nonlocal peak
        while not over.wait(0.002):
            peak = max(peak, anonymous_bytes())

    threading.Thread(target=watch).start()
    began = time.perf_counter()
    try:
        restore()
    finally:
        over.set()
    seconds = time.perf_counter() - began
    if not all((layer.weight.to_local() == at).all() for at, layer in enumerate(model)):
        raise SystemExit(f"{name} restored wrong values")
    added = torch.tensor(peak - before)
    dist.all_reduce(added, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{name}: at most {added / 1e9:.2f} GB a rank beyond its shard, in {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=4)
    args = parser.parse_args()
    layers = round(args.gigabytes * 1e9 / (4 * WIDTH**2))
    path = args.folder / "model.pt"

    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        args.folder.mkdir(parents=True, exist_ok=True)
        torch.save({f"{at}.weight": torch.full((WIDTH, WIDTH), float(at)) for at in range(layers)}, path)
    dist.barrier()
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),))).to_empty(device="cpu")
    with Checkpointer(args.folder / "run", {"model": model}, read_only=True) as ckpt:
        measure("ckpt-service", model, lambda: ckpt.restore(path))
    whole = StateDictOptions(full_state_dict=True)
    measure(
        "torch.load, mapped", model, lambda: set_model_state_dict(model, torch.load(path, mmap=True), options=whole)
    )
    dist.barrier()  # a rank that exits just after an all-reduce now and then aborts
    if dist.get_rank() == 0:
        path.unlink()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
