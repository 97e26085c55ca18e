"""Replicas that restore from MinIO: the bytes that it serves, and the time. It prints a line of JSON for each way.

    torchrun --nproc-per-node 2 benchmarks/replicas.py    # with minio on PATH

The peer is the same restore with each replica reading for itself. All use GPU 0, or else a small model on the CPU.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))
from workload import MODELS

from ckpt_service import Checkpointer
from ckpt_service.storage.stores.s3 import S3Store
from ckpt_service.transfer.restore import sharing
from tests.support.stores import s3

WAYS = {"shared": sharing.MIN_SHARED_BYTES, "each for itself": math.inf}


def count_reads():
    """Give a list that gets the size of each read from S3, of metadata too."""
    counts = []
    read = S3Store._read
    get = S3Store.get

    def counted_read(*args, **options):
        count = read(*args, **options)
        counts.append(count)
        return count

    def counted_get(*args):
        data = get(*args)
        counts.append(len(data))
        return data

    S3Store._read = counted_read
    S3Store.get = counted_get
    return counts


def trained(args, device):
    """Give a state that is the same on each rank, and its large tensors."""
    torch.manual_seed(0)
    with torch.device(device):
        model = MODELS[args.model][0](args.layers, args.width)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return {"model": model, "optimizer": optimizer}, [tensor.detach() for tensor in (*model.parameters(), *moments)]


def restore_once(ckpt, tensors, expected, counts):
    """Give the seconds, and the bytes that all ranks have read."""
    torch._foreach_zero_(tensors)
    tensors[-1].sum().item()
    counts.clear()
    dist.barrier()
    began = time.perf_counter()
    ckpt.restore()
    seconds = time.perf_counter() - began
    if not all(map(torch.equal, tensors, expected)):
        raise SystemExit("other values were restored than were saved")
    read = torch.tensor(sum(counts))
    dist.all_reduce(read)
    return seconds, read.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    _, args.layers, args.width = MODELS[args.model]
    device = "cuda"
    if not torch.cuda.is_available():
        device = "cpu"
        args.layers = 4
        args.width //= 2
    dist.init_process_group("gloo")
    state, tensors = trained(args, device)
    expected = [tensor.clone() for tensor in tensors]
    counts = count_reads()
    found = {way: [] for way in WAYS}
    with ExitStack() as stack:
        options = [None]
        if dist.get_rank() == 0:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            options = [stack.enter_context(s3.serve(folder)).options]
        dist.broadcast_object_list(options)
        stack.callback(dist.barrier)  # MinIO stays until all have closed
        ckpt = stack.enter_context(Checkpointer(f"s3://{s3.BUCKET}/replicas", state, storage_options=options[0]))
        nbytes = ckpt.save(1).wait().nbytes
        for way in [*WAYS] * args.repeats:
            sharing.MIN_SHARED_BYTES = WAYS[way]
            found[way].append(restore_once(ckpt, tensors, expected, counts))
    if dist.get_rank() == 0:
        for way, rows in found.items():
            seconds, read = zip(*rows, strict=True)
            figures = {"GB": nbytes / 1e9, "restore_s": statistics.median(seconds), "times_read": max(read) / nbytes}
            rounded = {key: round(value, 3) for key, value in figures.items()}
            print(json.dumps({"name": way, "model": args.model, "replicas": dist.get_world_size(), **rounded}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
