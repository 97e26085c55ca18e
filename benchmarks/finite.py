"""What looking for NaN and infinities adds to the pass that takes the checksums.

python benchmarks/finite.py [--gb 13.2] [--device cuda]
"""

import argparse
import statistics
import time

import torch

from ckpt_service.format import Role
from ckpt_service.format.blocks import BLOCK_BYTES
from ckpt_service.state.pieces import Agreement, Changes, Description
from ckpt_service.state.values.lifted import bound_shard
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.geometry import Geometry

TENSORS = 600
REPEATS = 21


def pass_ms(description, geometry, check_finite):
    """From the call until the host has the checksums and knows which tensors are not finite."""
    began = time.perf_counter()
    found = Boundary(description, geometry, check_finite).not_finite
    elapsed_ms = 1000 * (time.perf_counter() - began)
    if check_finite:
        assert found == [TENSORS - 1]
    else:
        assert found == []
    return elapsed_ms


def measure(nbytes, dtype, device):
    description = Description(1)
    for number in range(TENSORS):
        tensor = torch.randn(nbytes // TENSORS // dtype.itemsize, dtype=dtype, device=device)
        description.add(("data", str(number)), Role.BOUND, bound_shard(tensor), Agreement.OWN, Changes.IN_STEP)
    description.tensors[-1][-1] = torch.nan
    geometry = Geometry(description, BLOCK_BYTES)
    pairs = [[pass_ms(description, geometry, is_on) for is_on in (False, True)] for _ in range(REPEATS + 1)][1:]
    without, with_check = map(statistics.median, zip(*pairs, strict=True))
    added = statistics.median(second - first for first, second in pairs)
    print(f"{dtype}: checksums alone {without:.2f} ms, with the check {with_check:.2f} ms, added {added:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=13.2)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    for dtype in (torch.float32, torch.bfloat16):
        measure(int(args.gb * 1e9), dtype, args.device)
