"""What a dataset shard's record of seen rows costs in a step and in a save, and how fast a shard iterates.

python benchmarks/ray_data.py record --rows 100000000 --ranks 8 --ids shuffled
python benchmarks/ray_data.py iterate --rows 4000000
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import Future

import numpy as np
import ray
from ray.train import DataConfig, DatasetCheckpointConfig

from ckpt_service import Checkpointer
from ckpt_service.actors.data.dealer import Desk, start_dealer
from ckpt_service.actors.data.key_set import KeySet
from ckpt_service.actors.data.record import keys_in
from ckpt_service.actors.data.shard import DatasetShard
from ckpt_service.protocol.messages.job import Caller

BATCH = 256
BLOCK = 100_000
SAVES = 20


def keys_of_one_rank(ids, rows, ranks):
    draw = np.random.default_rng(0)
    if ids == "strings":
        return draw.integers(0, 2**64, rows // ranks, np.uint64)
    if ids == "shuffled":
        return draw.permutation(np.arange(rows, dtype=np.uint32))[: rows // ranks].astype(np.uint64)
    blocks = draw.permutation(rows // BLOCK)[::ranks]
    return (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel().astype(np.uint64)


def record(ids, rows, ranks):
    """Go through one rank's epoch, and save its shard alone now and then."""
    keys = keys_of_one_rank(ids, rows, ranks)
    shard = DatasetShard(Desk("train", "id", False, None, []), Caller(0, 0, 1), Future())
    steps_s, saves_s, sizes = [], [], []
    with tempfile.TemporaryDirectory() as folder, Checkpointer(folder, {"data": shard}) as ckpt:
        ckpt.save(0).wait()
        for step, part in enumerate(np.array_split(keys, SAVES), 1):
            for at in range(0, len(part), BATCH):
                began = time.perf_counter()
                shard.value.record.add(part[at : at + BATCH])
                steps_s.append(time.perf_counter() - began)
                if merge := shard.value.record._merge:  # training would leave it the time
                    merge.result()
            began = time.perf_counter()
            pending = ckpt.save(step)
            saves_s.append(time.perf_counter() - began)
            pending.wait()
            merged, recent = shard.value.record.pages()
            sizes.append(sum(map(len, merged + recent)))
    began = time.perf_counter()
    seen = KeySet()
    for page in merged + recent:
        seen.add(keys_in(page))
    print(
        f"{ids}, {rows:,} rows on {ranks}: a rank's record is at most {max(sizes) / 1e6:.2f} MB; "
        f"a step takes {statistics.mean(steps_s) * 1e6:.0f} us on average; "
        f"a save blocks for {statistics.median(saves_s) * 1e3:.1f} ms in the median and {max(saves_s) * 1e3:.1f} ms "
        f"at most; the dealer reads that record in {time.perf_counter() - began:.2f} s"
    )


def iterate(rows):
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    dataset = ray.data.range(rows, override_num_blocks=max(1, rows // BLOCK))
    config = DataConfig(dataset_checkpoint_configs={"train": DatasetCheckpointConfig("id")})
    ours = DatasetShard(start_dealer("train", dataset, config), Caller(0, 0, 1), Future())
    (rays,) = dataset.streaming_split(1, equal=True)
    rates = {"Ray's own shard": [], "dataset_shard": []}
    for _ in range(4):
        for found, shard in zip(rates.values(), (rays, ours), strict=True):
            began = time.perf_counter()
            assert sum(len(batch["id"]) for batch in shard.iter_torch_batches(batch_size=BATCH)) == rows
            found.append(rows / (time.perf_counter() - began))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found[1:]):,.0f} rows a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["record", "iterate"])
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--ids", choices=["blocks", "shuffled", "strings"], default="shuffled")
    args = parser.parse_args()
    if args.what == "record":
        record(args.ids, args.rows, args.ranks)
    else:
        iterate(args.rows)
