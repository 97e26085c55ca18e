"""The only module that touches Ray's private interfaces, and the process group's."""

from collections.abc import Iterator
from typing import Any

import ray


def started_cluster_address() -> str | None:
    """The address that `ray start` left on this host."""
    return ray._private.services.find_bootstrap_address(None)


def autoscaler_node_types() -> Iterator[tuple[dict[str, float], int | None]]:
    """Each type of node that the cluster may add: its resources, and its maximum count if it has one."""
    config = ray._private.state.state.get_cluster_config()
    for group in config.node_group_configs if config else ():
        yield dict(group.resources), None if group.max_count < 0 else group.max_count


def free_resources() -> list[dict[str, float]]:
    """What each live node has left."""
    return list(ray._private.state.available_resources_per_node().values())


def count_drivers() -> int:
    return sum(not job["IsDead"] for job in ray._private.state.jobs()) if ray.is_initialized() else 0


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def ray_train_num_to_keep() -> int | None:
    from ray.train.v2._internal.execution.context import get_train_context

    config = get_train_context().train_run_context.run_config.checkpoint_config
    return config.num_to_keep if config else None


def quiet_start_options() -> dict[str, Any]:
    """Options for `ray.init` that keep it from starting an idle process for each logical CPU."""
    return {"_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False}}


def group_store() -> Any:
    """The key-value store of the default process group."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def group_timeout_s() -> float:
    """How long a collective of the default process group waits, on the back end that waits least."""
    from torch.distributed import distributed_c10d

    group = distributed_c10d._get_default_group()
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    return min((item._timeout.total_seconds() for item in options if item is not None), default=float("inf"))


def abort_groups() -> None:
    """End every process group without waiting for the other ranks. NCCL's collectives then return garbage."""
    from torch.distributed import distributed_c10d

    if distributed_c10d.is_initialized():
        distributed_c10d._abort_process_group()
    # It counts a group that failed to form too, and every rank must give the next one the same name.
    distributed_c10d._world.group_count = 0


def free_cuda_workspaces() -> None:
    """cuBLAS keeps one for each stream that it has run on, and every new model makes new streams."""
    import torch

    torch._C._cuda_clearCublasWorkspaces()
