"""The only module that touches the private interfaces of torch's process groups and CUDA runtime."""

from typing import Any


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
