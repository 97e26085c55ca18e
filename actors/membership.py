"""A worker's place in one process group after another: joining, aborting from another thread, and leaving."""

import gc
import os
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from ckpt_service.actors import group_internals, sockets
from ckpt_service.actors.placement import Place, Seat
from ckpt_service.errors import CheckpointError
from ckpt_service.state.dtensor import forget_meshes

# Rank 0 is listening before the others are told where, so a longer wait could only be for a dead one.
_CONNECT_S = 20.0


class Membership:
    """Build it on the training thread."""

    def __init__(self, place: Place, backend: str | None, timeout_s: float) -> None:
        self._backend = backend or ("gloo" if place.gpu is None else "nccl")
        self._timeout = timedelta(seconds=timeout_s)
        self._place = place
        self._store: dist.TCPStore | None = None
        self._aborting = threading.Lock()
        self.device = torch.device("cpu") if place.gpu is None else torch.device("cuda", place.gpu)
        # Gloo would go by the host's name, which often resolves to loopback.
        if interface := sockets.interface_with(place.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # NCCL's watchdog would end a survivor's process, or abort its collective before its saves are poisoned.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        if place.gpu is not None:
            if place.gpu >= torch.cuda.device_count():
                raise CheckpointError(
                    f"Ray gave a worker GPU {place.gpu}, but torch {torch.__version__} sees "
                    f"{torch.cuda.device_count()} there. Install a CUDA build, or pass use_gpu=False"
                )
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()  # makes the context
        self._other_ports = sockets.listening_ports()

    def listen(self) -> int:
        """Open the next group's store, on its rank 0, and return the port."""
        self._store = dist.TCPStore(
            self._place.address, 0, is_master=True, timeout=self._timeout, wait_for_workers=False
        )
        return self._store.port

    def join(self, seat: Seat, master: tuple[str, int]) -> None:
        # Libraries take LOCAL_RANK for the index of the GPU.
        local_rank = seat.local_rank if seat.gpu is None else seat.gpu
        env = {"RANK": seat.rank, "WORLD_SIZE": seat.world_size, "LOCAL_RANK": local_rank}
        env |= {"LOCAL_WORLD_SIZE": seat.local_world_size, "MASTER_PORT": master[1]}
        os.environ.update({name: str(value) for name, value in env.items()}, MASTER_ADDR=master[0])
        # NCCL reads it once. It refuses two ranks on one GPU, unless it takes them for separate hosts.
        if self._place.shares_gpu:
            os.environ.setdefault("NCCL_HOSTID", f"{self._place.node}-{os.getpid()}")
        store = self._store or dist.TCPStore(*master, timeout=timedelta(seconds=_CONNECT_S))
        store.set_timeout(self._timeout)
        dist.init_process_group(
            self._backend,
            store=store,
            rank=seat.rank,
            world_size=seat.world_size,
            timeout=self._timeout,
            device_id=None if seat.gpu is None else self.device,
        )

    def abort(self) -> None:
        """From any thread: make the training thread's collectives return or raise."""
        store = self._store
        if "nccl" in self._backend:
            with self._aborting:
                group_internals.abort_groups()
        ports = sockets.listening_ports() - self._other_ports if "gloo" in self._backend else set()
        sockets.cut_connections_to(ports | ({store.port} if store else set()))

    def leave(self) -> None:
        """Call when nothing refers to the model any more."""
        with self._aborting:
            group_internals.abort_groups()
        self._store = None
        forget_meshes()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            group_internals.free_cuda_workspaces()
            torch.cuda.empty_cache()
