"""DeepSpeed can be imported only by the ranks of its own tests, since Trainer and Accelerate change where it can be."""

import os
import sys
from pathlib import Path

import pytest

HOME = Path(__file__).parents[3] / ".tools/deepspeed"
MARKS = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed"), pytest.mark.timeout(600)]  # a kernel takes a minute


def make_importable(device):
    sys.path.append(str(HOME))
    os.environ["PATH"] += f"{os.pathsep}{HOME / 'bin'}"
    os.environ.update(DS_ACCELERATOR=device.type, TORCH_EXTENSIONS_DIR=str(HOME / "kernels"))
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would be compiled, and never used
    deepspeed.utils.logger.setLevel("ERROR")
    # It goes by the processor's instructions, and torch has fp16 on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def prepare(rank):
    """Make a rank what torchrun would have started."""
    os.environ.update(RANK=str(rank.number), WORLD_SIZE=str(rank.size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")  # each poses as a host
    make_importable(rank.device)
    import deepspeed
    import torch.distributed as dist

    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
