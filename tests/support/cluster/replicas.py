"""Replicas under a launcher, which save and then restore: replicas.py URL. Each prints the share that it has read."""

import sys

import torch
import torch.distributed as dist

from ckpt_service import Checkpointer
from ckpt_service.storage.stores.s3 import S3Store

if __name__ == "__main__":
    dist.init_process_group("gloo")
    expected = torch.arange(16 << 20, dtype=torch.int32)
    counts, read_into = [], S3Store.read_into
    with Checkpointer(sys.argv[1], state := {"weights": expected.clone()}) as ckpt:
        ckpt.save(1).wait()
        state["weights"].zero_()
        S3Store.read_into = lambda *args: counts.append(len(args[-1])) or read_into(*args)
        ckpt.restore()
    assert torch.equal(state["weights"], expected)
    print(f"read {sum(counts) / expected.nbytes:.2f} of it\n", end="")
    dist.destroy_process_group()
