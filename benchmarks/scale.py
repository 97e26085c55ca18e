"""The real describer, planner, coordinator and format at 4,096 simulated ranks, and `ls` of 1,000 checkpoints.

Calls to the coordinator are made in its own process, so Ray's cost for each is left out. No tensor data is written.
"""

import asyncio
import gc
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.insert(0, str(Path(__file__).parents[1]))
from ckpt_service.format.blocks import BLOCK_BYTES
from ckpt_service.format.envelope import checksum_of, pack
from ckpt_service.format.manifest import MANIFEST, Kind, Manifest, Position
from ckpt_service.format.part import RankPart, part_name, piece_key
from ckpt_service.memory.arena import BUFFER_BYTES
from ckpt_service.protocol.messages.saving import RankInventory, Receipt, SaveRequest
from ckpt_service.source import Source
from ckpt_service.state.describer import Describer
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.stores.location import Location
from ckpt_service.storage.stores.store import in_parallel
from ckpt_service.transfer.restore.in_place import InPlaceRestore
from ckpt_service.transfer.save.catalog import Catalog
from tests.support.simulated import Simulated
from tests.support.stores import s3

ROWS = 40960
REPEATS = 10
# Ranks, tensors and columns. The first has 0.8 TB; the others have a tenth of its tensors, ranks or bytes.
CASES = [(4096, 3000, 1640), (4096, 300, 1640), (410, 3000, 1640), (4096, 3000, 164)]


def sharded_state(rank, ranks, tensors, shape):
    """One rank's shards, in memory that is never touched."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    mesh = dist.init_device_mesh("cpu", (ranks,))
    local = (-(-shape[0] // ranks), shape[1])
    spread = (
        DTensor.from_local(torch.empty(local), mesh, [Shard(0)], shape=shape, stride=(shape[1], 1))
        for _ in range(tensors)
    )
    return {"model": torch.nn.ParameterList(spread)}


async def save_repeatedly(url, ranks, tensors, shape):
    description = Describer(sharded_state(0, ranks, tensors, shape), ranks).describe()
    catalog = Catalog()
    first = catalog.inventory(description)
    keys = np.array([piece_key(piece.name) for piece in description.pieces], np.uint64)
    part = RankPart.plan(keys, np.array([tensor.nbytes for tensor in description.tensors]), BLOCK_BYTES, BUFFER_BYTES)
    part = replace(part, values={k: v.data for k, v in description.values.items()})
    nbytes = part.stream_bytes
    regions = np.frombuffer(first.regions, np.int64)
    shift = np.tile([shape[0] // ranks, 0, 0, 0], tensors)
    holdings = [
        RankInventory(bytes(bytearray(first.catalog)), (regions + rank * shift).tobytes()) for rank in range(ranks)
    ]
    digests = [held.digest for held in holdings]
    sealed = part.encode()
    # A coordinator never imports torch, whose objects would add 0.2 s to each full collection here.
    gc.collect()
    gc.freeze()
    job = await Simulated(url, ranks).open()
    seconds = []
    for step, sent in enumerate([holdings] + REPEATS * [digests]):
        began = time.perf_counter()
        tickets = await job.join(SaveRequest(step, Kind.SHARDED), sent)
        info = await job.commit(tickets, [Receipt(checksum_of(sealed), nbytes, pack([]))] * ranks)
        seconds.append(time.perf_counter() - began)
    Path(info.path, part_name(0)).write_bytes(sealed)
    for rank in range(1, ranks):
        os.link(Path(info.path, part_name(0)), Path(info.path, part_name(rank)))
    return info, (seconds[0], statistics.mean(seconds[1:]))


def save(*args):
    return asyncio.run(save_repeatedly(*args))


def plan_restore(path, ranks, tensors, shape):
    """On three quarters as many ranks. Returns the seconds, and how far the peak of memory rose."""
    ranks = ranks * 3 // 4
    state = sharded_state(ranks // 2, ranks, tensors, shape)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    began = time.perf_counter()
    checkpoint = Checkpoint(Location.of(path).open(), ranks // 2, ranks)
    InPlaceRestore(checkpoint, state, Source(path), ranks // 2, ranks).check({})
    seconds = time.perf_counter() - began
    status = Path("/proc/self/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 - before


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def time_ls(folder, count=1000):
    with s3.serve(folder) as server:
        url = f"s3://{s3.BUCKET}/run"
        run = Run(Location.of(url, server.options).open())
        first = Manifest("run", Position(1, 0), 0, Kind.SHARDED, 4096, 10**12, {"loss": 1.0}, time.time(), 0)

        def commit(step):
            manifest = replace(first, position=Position(1, step), step=step)
            run.folder_of(Attempt(manifest.position, step)).put(MANIFEST, manifest.encode())

        in_parallel(commit, range(count))
        began = time.perf_counter()
        command = [sys.executable, "-m", "ckpt_service", "ls", url]
        lines = subprocess.run(
            command, env=os.environ | server.env, capture_output=True, check=True
        ).stdout.splitlines()
        assert len(lines) == count + 1
        return time.perf_counter() - began


def main():
    for ranks, tensors, columns in CASES:
        shape = (-(-ROWS // ranks) * ranks, columns)
        with tempfile.TemporaryDirectory() as folder:
            info, (first_s, repeat_s) = in_a_new_process(save, folder, ranks, tensors, shape)
            plan_s, plan_bytes = in_a_new_process(plan_restore, info.path, ranks, tensors, shape)
        figures = {"GB": info.nbytes / 1e9, "first_s": first_s, "repeat_s": repeat_s}
        figures |= {"plan_restore_s": plan_s, "plan_restore_MB": plan_bytes / 1e6}
        print(
            json.dumps({"ranks": ranks, "tensors": tensors} | {k: round(v, 3) for k, v in figures.items()}), flush=True
        )
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"ls_of_1000_s": round(time_ls(folder), 2)}))


if __name__ == "__main__":
    main()
