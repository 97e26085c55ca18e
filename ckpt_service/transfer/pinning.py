"""Registering host memory with CUDA, so that copies to and from it run at the speed of the bus."""

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process


def pin(memory: Tensor, device: torch.device) -> None:
    """It holds up every kernel launch, and takes eight times as long on pages that were never touched."""
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)
    if int(status):
        raise CheckpointError(
            f"cannot pin {memory.nbytes} more bytes of host memory: {status}. Raise the limit on locked memory, "
            "or set Staging(host_bytes=...) lower"
        )


def unpin(memory: Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
