"""ckpt-service beside PyTorch DCP and torch_checkpointing, in one run. It prints a line of JSON for each series.

    pip install '.[benchmarks]'     # and put minio on PATH
    python benchmarks/compare.py

With no GPU it trains a small model. The last checkpoint of each series is restored and compared.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import ray
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import lost_time
from contenders import Dcp, Ours, TorchCheckpointing, TunedDcp
from raw_rates import Raw
from workload import Workload

from ckpt_service import Schedule, Staging
from ckpt_service.actors.cluster import Lease
from tests.support import s3

PARTS = ("lost", "spare", "snapshots", "storage", "peers")
PEERS = {"dcp-tuned": TunedDcp, "torch_checkpointing": TorchCheckpointing, "dcp": Dcp}


def report(measure, name, figures):
    rounded = {key: round(value, 3) for key, value in figures.items()}
    print(json.dumps({"measure": measure, "name": name, **rounded}), flush=True)


def host_bytes():
    """The buffers, and the private memory of the keeper and the coordinator."""
    total = 0
    for actor in ray._private.state.actors().values():
        if actor["State"] == "ALIVE":
            total += psutil.Process(actor["Pid"]).memory_info().rss - psutil.Process(actor["Pid"]).memory_info().shared
            files = Path(f"/proc/{actor['Pid']}/fd").iterdir()
            total += max((f.stat().st_blocks * 512 for f in files if "memfd:ckpt" in os.path.realpath(f)), default=0)
    return total


class Run:
    def __init__(self, args, ram, disk, server):
        self.args, self.ram, self.disk, self.server = args, ram, disk, server
        self.workload = workload = Workload(args.layers, args.width)
        self.long, self.short = (workload.calibrate(ms / 1000) for ms in args.step_ms)
        hardware = torch.cuda.get_device_name() if workload.on_gpu else "CPU"
        report(
            "workload", f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}", {"GB": workload.nbytes / 1e9}
        )

    def lost(self):
        workload = self.workload
        workload.use(self.long)
        ours, first = lost_time.first_save(workload, lambda: Ours(workload, f"{self.ram}/lost"), self.args.warm_s)
        report("first save", ours.name, first)
        self._both_steps(ours, self.args.pairs)
        extra = workload.peak_gpu_bytes(lambda: (ours.delete(), lost_time.save_window(workload, ours)))
        extra -= workload.peak_gpu_bytes(workload.step)
        report("memory", ours.name, {"host_per_shard": host_bytes() / workload.nbytes, "gpu_MB": extra / 1e6})
        self._end(ours)

    def spare(self):
        workload = self.workload
        workload.use(self.short)
        ours = Ours(workload, f"{self.ram}/spare", staging=Staging(gpu_bytes=int(self.args.gpu_gb * 1e9)))
        self._durable_s(ours)
        report("lost", f"{ours.name}, gpu_bytes", lost_time.series(workload, ours, self.args.pairs))
        self._end(ours)

    def snapshots(self):
        self.workload.use(self.long)
        ours = Ours(self.workload, f"{self.ram}/snapshots", schedule=Schedule(memory_every_steps=1))
        for thread in ours.ckpt._session.keeper.pool._warmers:
            thread.join()
        for _ in range(3):  # the keeper is slow on pages that it reads for the first time
            ours.ckpt.step(lost_time.next_number())
            self.workload.timed(3)
        report("snapshots", ours.name, lost_time.snapshots(self.workload, ours, max(2, self.args.pairs // 2)))
        ours.close()

    def storage(self):
        workload, raw, minio, repeats = self.workload, Raw(self.workload.nbytes), f"{self.ram}/minio", self.args.repeats
        for measure, url in (("disk", f"{self.disk}/ours"), ("MinIO", f"s3://{s3.BUCKET}/ours")):
            ours, rows = Ours(workload, url, minio), []
            self._durable_s(ours)  # warms the pool
            for _ in range(repeats):
                ours.delete()
                raw_s = (
                    (raw.write_s(f"{self.disk}/raw"),) if measure == "disk" else raw.put_and_get_s(self.server, minio)
                )
                rows.append((self._durable_s(ours), workload.restored_s(ours.restore), *raw_s))
            medians = [statistics.median(column) for column in zip(*rows, strict=True)]
            report(measure, ours.name, dict(zip(("durable_s", "restore_s"), medians, strict=False)))
            report(measure, "raw", dict(zip(("durable_s", "restore_s"), medians[2:], strict=False)))
            self._end(ours)
        ours = Ours(workload, f"{self.ram}/small", staging=Staging(host_bytes=(budget := workload.nbytes // 6)))
        figures = {"durable_s": self._durable_s(ours), "restore_s": workload.restored_s(ours.restore)}
        report(
            "memory", f"{ours.name}, host_bytes", figures | {"budget_GB": budget / 1e9, "host_GB": host_bytes() / 1e9}
        )
        self._end(ours)

    def peers(self):
        workload = self.workload
        for kind in map(PEERS.get, self.args.peers):
            workload.use(self.long)
            url = f"{self.ram}/{kind.__name__}"
            peer, first = lost_time.first_save(workload, lambda kind=kind, url=url: kind(workload, url), 0)
            report("first save", peer.name, first)
            if kind is Dcp:
                report("lost", peer.name, lost_time.series(workload, peer, 2))
            else:
                self._both_steps(peer, self.args.peer_pairs)
                peer.delete()
                peer.url = f"{self.disk}/{kind.__name__}"
                report("disk", peer.name, {"durable_s": self._durable_s(peer)})
            if kind is TunedDcp:
                peer.delete()
                peer.url, peer.bucket_folder = f"s3://{s3.BUCKET}/dcp", f"{self.ram}/minio"
                figures = {"durable_s": self._durable_s(peer), "restore_s": workload.restored_s(peer.restore)}
                report("MinIO", peer.name, figures)
            self._end(peer)

    def _both_steps(self, contender, pairs):
        for pace in (self.long, self.short):
            self.workload.use(pace)
            report("lost", contender.name, lost_time.series(self.workload, contender, pairs))

    def _durable_s(self, contender):
        self.workload.remember()
        os.sync()
        began = time.perf_counter()
        contender.start(lost_time.next_number())
        contender.wait()
        return time.perf_counter() - began

    def _end(self, contender):
        contender.delete()
        contender.close()


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--layers", type=int, default=20 if on_gpu else 2)
    parser.add_argument("--width", type=int, default=2048 if on_gpu else 256)
    parser.add_argument("--step-ms", type=float, nargs=2, default=[487, 134])
    parser.add_argument("--gpu-gb", type=float, default=10, help="for Staging(gpu_bytes=...)")
    parser.add_argument("--pairs", type=int, default=20 if on_gpu else 4)
    parser.add_argument("--peer-pairs", type=int, default=8 if on_gpu else 2)
    parser.add_argument("--repeats", type=int, default=3 if on_gpu else 1, help="of each save to disk and to MinIO")
    parser.add_argument("--warm-s", type=float, default=15 if on_gpu else 2, help="training before the first save")
    parser.add_argument("--ram", default="/dev/shm", help="a folder on a RAM disk, which also holds MinIO's data")
    parser.add_argument("--disk", default=tempfile.gettempdir(), help="a folder on a disk")
    args = parser.parse_args()
    with ExitStack() as stack:
        ram, disk = (stack.enter_context(tempfile.TemporaryDirectory(dir=path)) for path in (args.ram, args.disk))
        server = stack.enter_context(s3.serve(Path(ram, "minio")))
        os.environ.update(server.env)
        stack.callback(Lease(None).release)
        run = Run(args, ram, disk, server)
        for part in args.parts:
            getattr(run, part)()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
