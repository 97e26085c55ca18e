"""ckpt-service beside PyTorch DCP and torch_checkpointing, in one run. It prints a line of JSON for each series.

    pip install '.[benchmarks]'     # and put minio on PATH
    python benchmarks/compare.py --model moe

Each part sets its contenders side by side, and can be run alone. With no GPU it trains a small model.
The last checkpoint of our series and of tuned DCP's is restored and compared.
"""

import argparse
import functools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed.checkpoint as dcp

sys.path.insert(0, str(Path(__file__).parents[1]))
import lost_time
import restores
import save_profile
import snapshots
from bare_copy import BareCopy
from contenders import Dcp, Ours, TorchCheckpointing, TunedDcp
from raw_rates import Raw
from workload import MODELS, Workload

from ckpt_service import Schedule, Staging
from ckpt_service.actors.runtime.cluster import RayConnection
from tests.support.stores import s3

PARTS = ("long", "stores", "short", "short_peers", "snapshots", "restores", "s3", "storage", "profile")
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
        self.args = args
        self.ram = ram
        self.disk = disk
        self.server = server
        workload = Workload(args.layers, args.width, model=args.model)
        self.workload = workload
        self.long_batch, self.short_batch = (workload.calibrate(ms / 1000) for ms in args.step_ms)
        self.gpu_bytes = int(args.gpu_gb * 1e9)
        self.bare = None
        hardware = "CPU"
        if workload.on_gpu:
            self.bare = BareCopy(workload)
            hardware = torch.cuda.get_device_name()
        self.peers = [PEERS[name] for name in args.peers]
        self.tuned_peers = [kind for kind in self.peers if kind is not Dcp]
        host = f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}"
        report("workload", f"{args.model} on {host}", {"GB": workload.nbytes / 1e9})

    def long(self):
        """A series with steps that are longer than the copy to host memory. Our first save is measured too."""
        workload = self.workload
        args = self.args
        workload.use(self.long_batch)
        ours, first = lost_time.first_save(workload, lambda: Ours(workload, f"{self.ram}/long"), args.warm_s)
        report("first save", ours.name, first)
        self._our_series("long step", ours)
        self._memory(ours)
        self._end(ours)
        self._floor("long step")
        for kind in self.peers:
            self._peers_series("long step", kind)

    def stores(self):
        """The same series for us, to a disk and to MinIO."""
        self.workload.use(self.long_batch)
        for name, url in (("disk", f"{self.disk}/series"), ("MinIO", f"s3://{s3.BUCKET}/series")):
            ours = Ours(self.workload, url, f"{self.ram}/minio")
            self._durable_s(ours)
            self._our_series(f"long step, {name}", ours)
            self._end(ours)

    def restores(self):
        """A new process's first restore, and then the weights alone from a disk."""
        workload = self.workload
        args = self.args
        ours = Ours(workload, f"{self.ram}/first")
        theirs = Dcp(workload, f"{self.ram}/first-dcp")
        self._durable_s(ours)
        dcp.save(theirs.state, storage_writer=dcp.FileSystemWriter(theirs.url, thread_count=8))
        for name, path in ((ours.name, ours.path), ("DCP", theirs.url)):
            seconds = restores.in_new_process(name, path, args.model, args.layers, args.width, workload.fingerprint())
            report("first restore", name, {"restore_s": seconds})
        shutil.rmtree(theirs.url)
        self._end(ours)
        ours = Ours(workload, f"{self.disk}/weights")
        self._durable_s(ours)
        for name, figures in restores.weights(workload, ours, f"{self.disk}/model.safetensors", args.repeats):
            report("weights", name, figures)
        self._end(ours)

    def short(self):
        """Steps that are shorter than the copy."""
        self.workload.use(self.short_batch)
        ours = self._warmed("short", gpu_bytes=self.gpu_bytes)
        self._our_series("short step, gpu_bytes", ours)
        report("profile, short step", ours.name, save_profile.on_the_host(self.workload, ours))
        self._end(ours)
        self._floor("short step, unfenced", is_fenced=False)

    def short_peers(self):
        self.workload.use(self.short_batch)
        for kind in self.tuned_peers:
            self._peers_series("short step", kind)

    def profile(self):
        """Where the time of a save goes. It comes last, since the profiler slows what follows."""
        workload = self.workload
        workload.use(self.long_batch)
        ours = self._warmed("profile", gpu_bytes=0)
        report("profile, long step", ours.name, save_profile.on_the_host(workload, ours))
        if workload.on_gpu:
            report("profile, kernels", ours.name, save_profile.on_the_gpu(workload, ours))
        self._end(ours)

    def snapshots(self):
        self.workload.use(self.long_batch)
        ours = Ours(self.workload, f"{self.ram}/snapshots", schedule=Schedule(memory_every_steps=1))
        ours.warm()
        for name, figures in snapshots.compare(self.workload, ours, self.bare, self.args.rounds):
            report("snapshots", name, figures)
        ours.close()

    def s3(self):
        """Saves to MinIO that nothing trains beside, and their restores."""
        raw = Raw(self.workload.nbytes)
        secure = f"{self.ram}/minio-tls"
        with tempfile.TemporaryDirectory() as certificates, s3.serve(secure, certificates=certificates) as with_tls:
            for name, server, folder in (("MinIO", self.server, f"{self.ram}/minio"), ("MinIO, TLS", with_tls, secure)):
                clients = {"raw": raw.put_and_get_s, "obstore": raw.obstore_s}
                ours = Ours(self.workload, f"s3://{s3.BUCKET}/ours", folder, storage_options=server.options)
                self._beside_raw(
                    name, ours, **{key: functools.partial(one, server, folder) for key, one in clients.items()}
                )

    def storage(self):
        """The same for a disk, for a small budget of memory, and for the peers."""
        workload = self.workload
        raw = Raw(self.workload.nbytes)
        minio = f"{self.ram}/minio"
        self._beside_raw("disk", Ours(workload, f"{self.disk}/ours"), raw=lambda: [raw.write_s(f"{self.disk}/raw")])
        budget = workload.nbytes // 6
        ours = Ours(workload, f"{self.ram}/small", staging=Staging(host_bytes=budget))
        figures = self._save_and_restore(ours) | {"budget_GB": budget / 1e9, "host_GB": host_bytes() / 1e9}
        report("memory", f"{ours.name}, host_bytes", figures)
        self._end(ours)
        for kind in self.tuned_peers:
            peer = kind(workload, f"{self.ram}/warming")
            self._durable_s(peer)
            peer.delete()
            peer.url = f"{self.disk}/{kind.__name__}"
            report("disk", peer.name, self._save_and_restore(peer))
            if kind is TunedDcp:  # the other has no S3 back end
                peer.delete()
                peer.url = f"s3://{s3.BUCKET}/dcp"
                peer.bucket_folder = minio
                report("MinIO", peer.name, self._save_and_restore(peer))
            self._end(peer)

    def _our_series(self, measure, ours):
        figures = lost_time.series(self.workload, ours, self.args.pairs)
        report(measure, ours.name, figures | {"restore_s": self.workload.restored_s(ours.restore)})

    def _peers_series(self, measure, kind):
        peer = kind(self.workload, f"{self.ram}/{kind.__name__}")
        self._durable_s(peer)
        pairs = 2 if kind is Dcp else self.args.peer_pairs
        figures = lost_time.series(self.workload, peer, pairs)
        if kind is TunedDcp:
            figures["restore_s"] = self.workload.restored_s(peer.restore)
        report(measure, peer.name, figures)
        self._end(peer)

    def _floor(self, measure, is_fenced=True):
        if bare := self.bare:
            bare.is_fenced = is_fenced
            report(measure, bare.name, lost_time.series(self.workload, bare, self.args.floor_pairs))
            bare.is_fenced = True
            self._durable_s(bare)
            self.workload.restored_s(bare.restore)

    def _warmed(self, name, gpu_bytes):
        """Open ours, and save once. A save before any step is copied another way, and so would warm other graphs."""
        ours = Ours(self.workload, f"{self.ram}/{name}", staging=Staging(gpu_bytes=gpu_bytes))
        ours.warm()
        self.workload.timed(2)
        self._durable_s(ours)
        return ours

    def _beside_raw(self, measure, ours, **clients):
        self._durable_s(ours)  # warms the pool
        rows = {name: [] for name in (*clients, ours.name)}
        for _ in range(self.args.repeats):
            ours.delete()
            for name, seconds in clients.items():
                rows[name].append(dict(zip(("durable_s", "restore_s"), seconds(), strict=False)))
            rows[ours.name].append(self._save_and_restore(ours))
        for name, found in rows.items():
            print(measure, name, found, file=sys.stderr)
            report(measure, name, {key: statistics.median(row[key] for row in found) for key in found[0]})
        self._end(ours)

    def _memory(self, ours):
        workload = self.workload
        ours.delete()
        extra = workload.peak_gpu_bytes(lambda: lost_time.save_window(workload, ours))
        extra -= workload.peak_gpu_bytes(workload.step)
        report("memory", ours.name, {"host_per_shard": host_bytes() / workload.nbytes, "gpu_MB": extra / 1e6})

    def _save_and_restore(self, contender):
        return {"durable_s": self._durable_s(contender), "restore_s": self.workload.restored_s(contender.restore)}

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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--layers", type=int, help="by default, with the width, for about 13 GB")
    parser.add_argument("--width", type=int)
    parser.add_argument("--step-ms", type=float, nargs=2, default=[400, 200])
    parser.add_argument("--gpu-gb", type=float, default=10, help="for Staging(gpu_bytes=...)")
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--peer-pairs", type=int, default=8)
    parser.add_argument("--floor-pairs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=20, help="of snapshots beside the bare copy")
    parser.add_argument("--repeats", type=int, default=3, help="of each save to disk and to MinIO")
    parser.add_argument("--warm-s", type=float, default=15, help="training before the first save")
    parser.add_argument("--ram", default="/dev/shm", help="a folder on a RAM disk, which also holds MinIO's data")
    parser.add_argument("--disk", default=tempfile.gettempdir(), help="a folder on a disk")
    if not torch.cuda.is_available():
        parser.set_defaults(layers=2, width=256, pairs=4, peer_pairs=2, rounds=2, repeats=1, warm_s=2)
    args = parser.parse_args()
    _, layers, width = MODELS[args.model]
    args.layers = args.layers or layers
    args.width = args.width or width
    with ExitStack() as stack:
        ram, disk = (stack.enter_context(tempfile.TemporaryDirectory(dir=path)) for path in (args.ram, args.disk))
        server = stack.enter_context(s3.serve(Path(ram, "minio")))
        os.environ.update(server.env)
        stack.callback(RayConnection(None).release)
        run = Run(args, ram, disk, server)
        if run.bare:
            stack.callback(run.bare.close)
        for part in args.parts:
            getattr(run, part)()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
