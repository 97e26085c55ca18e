"""Where a group's workers run: how many the cluster can hold, their ranks, and each one's GPU."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray

from ckpt_service.actors.runtime import internals
from ckpt_service.errors import CheckpointError

# Ray would show a worker only its own GPU. NCCL needs to see its peers' for NVLink and shared memory.
WORKER_ENV = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


class WorkerLocation(NamedTuple):
    node: str
    address: str
    gpu: int | None  # the index among the GPUs that the worker sees
    shares_gpu: bool = False
    raylet: str = ""  # its address, by which the host is probed

    @classmethod
    def here(cls, gpus_per_worker: float) -> "WorkerLocation":
        """Describe the worker that calls this."""
        context = ray.get_runtime_context()
        assigned = context.get_accelerator_ids().get("GPU")
        gpu = None
        if assigned:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            if visible:
                gpu = [item.strip() for item in visible.split(",")].index(assigned[0])
            else:
                gpu = int(assigned[0])
        shares_gpu = gpu is not None and gpus_per_worker <= 0.5
        return cls(context.get_node_id(), ray.util.get_node_ip_address(), gpu, shares_gpu, internals.raylet_address())


@dataclass(frozen=True)
class RankAssignment:
    """What one worker needs to know to join the process group."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    gpu: int | None


def assignments(locations: Sequence[WorkerLocation]) -> list[RankAssignment]:
    """Give each location a rank. Ranks run through one node after another, by GPU."""
    nodes = list(dict.fromkeys(location.node for location in locations))
    order = sorted(range(len(locations)), key=lambda at: (nodes.index(locations[at].node), locations[at].gpu or 0))
    per_node = Counter(location.node for location in locations)
    assigned: Counter[str] = Counter()
    found = {}
    for rank, at in enumerate(order):
        location = locations[at]
        found[at] = RankAssignment(rank, len(locations), assigned[location.node], per_node[location.node], location.gpu)
        assigned[location.node] += 1
    return [found[at] for at in range(len(locations))]


def worker_resources(use_gpu: bool | None, given: Mapping[str, float] | None) -> dict[str, float]:
    """Settle what each worker takes: by default one CPU, and one GPU if the cluster has any."""
    resources = dict(given or {})
    if any(
        isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount < math.inf
        for amount in resources.values()
    ):
        raise CheckpointError(
            f"resources_per_worker must map names to amounts, as in {{'CPU': 4, 'GPU': 1}}, not {given!r}"
        )
    if use_gpu is None:
        if "GPU" in resources:
            use_gpu = resources["GPU"] > 0
        else:
            use_gpu = present_capacity({"GPU": 1}) > 0
        if not (use_gpu or "GPU" in resources) and internals.may_autoscale():
            raise CheckpointError(
                "the cluster has no GPU now, but may add some. Say which to use with use_gpu=, or --gpu or --no-gpu"
            )
    gpus = resources.setdefault("GPU", float(use_gpu))
    if (gpus > 0) != use_gpu or gpus > 1:
        raise CheckpointError(
            f"use_gpu={use_gpu} does not go with {gpus:g} GPUs for each worker: a GPU worker takes up to one"
        )
    resources = {name: amount for name, amount in {"CPU": 1, **resources}.items() if amount}
    if not resources:
        raise CheckpointError("a worker needs some of a resource, so that it can be placed")
    return resources


def present_capacity(resources: Mapping[str, float]) -> int:
    return _fit((node["Resources"] for node in ray.nodes() if node["Alive"]), resources)


def capacity(resources: Mapping[str, float]) -> float:
    """How many workers the cluster could ever hold, as far as can be told."""
    if internals.may_autoscale():
        return math.inf
    return present_capacity(resources)


def format_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())


def check_capacity(count: int, resources: Mapping[str, float]) -> None:
    if (most := capacity(resources)) < count:
        raise CheckpointError(
            f"the Ray cluster can hold at most {most:g} workers of {format_resources(resources)}, not {count}. "
            "Ask for fewer, change resources_per_worker, or add nodes"
        )


def free_now(resources: Mapping[str, float]) -> int:
    return _fit(internals.free_resources(), resources)


def _fit(nodes: Iterable[Mapping[str, float]], resources: Mapping[str, float]) -> int:
    def fits(name: str, offered: float, amount: float) -> int:
        # A fraction of a GPU cannot lie across two.
        if name == "GPU" and offered >= 1:
            return int(offered) * int(1 / amount + 1e-9)
        return int(offered / amount + 1e-9)

    return sum(min(fits(name, node.get(name, 0), amount) for name, amount in resources.items()) for node in nodes)
