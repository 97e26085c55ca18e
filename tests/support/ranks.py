"""Real process groups in Ray actors, kept between tests since starting them takes most of the time."""

import gc
import io
import os
import traceback
from datetime import timedelta

import pytest
import ray
import torch
import torch.distributed as dist
from ray import cloudpickle

import ckpt_service
from tests.support import local


class Rank:
    """What a test's function is given. `save` and `restore` go through a Checkpointer that stays open."""

    def __init__(self, number, size, device, folder):
        self.number, self.size, self.url = number, size, f"{folder}/run"
        self.device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        if device == "cuda":
            # Several NCCL ranks share the one card by posing as separate hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{number}"
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.deterministic = True
        torch.set_num_threads(1)
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=90), size, number)
        self.state = {"nothing yet": None}
        self.ckpt = (ckpt_service if size > 1 else local).Checkpointer(self.url, self.state)
        self._meshes = {}

    def mesh(self, *shape, names=None):
        if (shape, names) not in self._meshes:
            self._meshes[shape, names] = dist.init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._meshes[shape, names]

    def use(self, state):
        """Make `state` the Checkpointer's, and return the dict that restores assign to."""
        if state is not self.state:
            self.state.clear()
            self.state.update(state)
        return self.state

    def save(self, state, kind="sharded", step=1):
        self.use(state)
        return self.ckpt.save(step, kind=kind).wait().path

    def restore(self, state, source, **options):
        self.use(state)
        return self.ckpt.restore(source, **options)


@ray.remote(num_cpus=0)
class _Actor:
    def start(self, prepare, *args):
        self.rank = Rank(*args)
        if prepare:
            prepare(self.rank)
        gc.freeze()

    def run(self, payload):
        try:
            function, args = cloudpickle.loads(payload)
            # Ray's own serialisation does not take every dtype.
            torch.save(function(self.rank, *args), result := io.BytesIO())
        except BaseException:
            return f"on rank {self.rank.number}:\n{traceback.format_exc()}"
        return result.getvalue()

    def stop(self):
        self.rank.ckpt.__exit__(SystemExit, None, None)  # tests leave failed saves behind on purpose


class Pools:
    def __init__(self, tmp_path_factory, prepare=None):
        """Each new rank calls `prepare(rank)`."""
        self._prepare = prepare
        self._folders = tmp_path_factory
        self._pools = {}

    def run(self, size, device, function, *args):
        if (size, device) not in self._pools:
            folder = str(self._folders.mktemp(f"ranks-{size}"))
            actors = [_Actor.remote() for _ in range(size)]
            ray.get([actor.start.remote(self._prepare, at, size, device, folder) for at, actor in enumerate(actors)])
            self._pools[size, device] = actors
        calls = [actor.run.remote(cloudpickle.dumps((function, args))) for actor in self._pools[size, device]]
        results, pending, failure = {}, calls, None
        try:
            while pending and not failure:
                (call,), pending = ray.wait(pending)
                results[call] = ray.get(call)
                failure = results[call] if isinstance(results[call], str) else None
        finally:
            # The ranks may be out of step, or stuck in a collective.
            for actor in self._pools.pop((size, device)) if pending or failure else ():
                ray.kill(actor)
        if failure:
            pytest.fail(failure, pytrace=False)
        return [torch.load(io.BytesIO(result), "cpu", weights_only=False) for result in map(results.get, calls)]

    def close(self):
        ray.get([actor.stop.remote() for actors in self._pools.values() for actor in actors])
        self._pools.clear()
