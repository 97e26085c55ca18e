"""A worker's place in one process group after another: joining, aborting from another thread, and leaving.

This touches the private interfaces of torch's process groups and CUDA runtime.
"""

import gc
import os
import threading
from collections.abc import Collection
from datetime import timedelta

import torch
import torch.distributed as dist

from ckpt_service.actors.group import sockets
from ckpt_service.actors.group.placement import RankAssignment, WorkerLocation
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol.network import LOOPBACK, listen_at
from ckpt_service.state.deepspeed.leaving import forget_engines
from ckpt_service.state.sharding.dtensor import forget_meshes

# Rank 0 is listening before the others are told where, so a longer wait could only be for a dead one.
_CONNECT_S = 20.0


class Membership:
    """Build it on the training thread."""

    def __init__(self, location: WorkerLocation, backend: str | None, timeout_s: float) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        self._location = location
        self._store: dist.TCPStore | None = None
        self._master: sockets.Address | None = None
        self._aborting = threading.RLock()
        self._generation = -1  # the last that it has begun to join
        if location.gpu is None:
            self.device = torch.device("cpu")
            self._backend = backend or "gloo"
        else:
            self.device = torch.device("cuda", location.gpu)
            self._backend = backend or "nccl"
        # Gloo would go by the host's name, which often resolves to loopback.
        if interface := sockets.interface_with(location.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if location.address == LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # NCCL's watchdog would end a survivor's process, or abort its collective before its saves are poisoned.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        # Whatever that says, a watchdog that sees an error first sleeps for four times this, and holds up the abort.
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250")
        if location.gpu is not None:
            if location.gpu >= torch.cuda.device_count():
                raise CheckpointError(
                    f"Ray gave a worker GPU {location.gpu}, but torch {torch.__version__} sees "
                    f"{torch.cuda.device_count()} there. Install a CUDA build, or pass use_gpu=False"
                )
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()  # makes the context
        self.listeners = sockets.GlooListeners()

    def listen(self, generation: int) -> int:
        """Open the next group's store, on its rank 0, and return the port."""
        self._begin(generation)
        address = self._location.address
        listener = listen_at(address)  # torch would listen on every interface
        self._store = dist.TCPStore(
            address,
            listener.getsockname()[1],
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._master = self._location.address, self._store.port
        return self._store.port

    def join(self, generation: int, assignment: RankAssignment, master: tuple[str, int]) -> dist.ProcessGroup:
        self._begin(generation)
        self._master = master
        # Libraries take LOCAL_RANK for the index of the GPU.
        if assignment.gpu is None:
            local_rank = assignment.local_rank
            device_id = None
        else:
            local_rank = assignment.gpu
            device_id = self.device
        env = {"RANK": assignment.rank, "WORLD_SIZE": assignment.world_size, "LOCAL_RANK": local_rank}
        env |= {"LOCAL_WORLD_SIZE": assignment.local_world_size, "MASTER_PORT": master[1]}
        os.environ.update({name: str(value) for name, value in env.items()}, MASTER_ADDR=master[0])
        # NCCL reads it once. It refuses two ranks on one GPU, unless it takes them for separate hosts.
        if self._location.shares_gpu:
            os.environ.setdefault("NCCL_HOSTID", f"{self._location.node}-{os.getpid()}")
        store = self._store or dist.TCPStore(*master, timeout=timedelta(seconds=_CONNECT_S))
        store.set_timeout(self._timeout)
        dist.init_process_group(
            self._backend,
            store=store,
            rank=assignment.rank,
            world_size=assignment.world_size,
            timeout=self._timeout,
            device_id=device_id,
        )
        return dist.distributed_c10d._get_default_group()

    def abort(self, generation: int, peers: Collection[sockets.Address]) -> None:
        """Make the training thread's collectives return or raise. Any thread may call it.

        `peers` are where the other workers' gloo groups listen. A call that comes so late that the next generation has
        begun does nothing.
        """
        with self._aborting:
            if generation < self._generation:
                return
            master = self._master
            if "nccl" in self._backend:
                self._abort_groups()
            addresses = {*peers, *self.listeners.addresses}
            if master:
                addresses.add(master)
            sockets.cut_connections_to(addresses)

    def leave(self) -> None:
        """End the process group and free its memory, once nothing refers to the model any more."""
        self._abort_groups()
        self._store = None
        self._master = None
        self.listeners.forget()
        forget_meshes()
        forget_engines()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()  # there is one for each stream, and each model makes new streams
            torch.cuda.empty_cache()

    def _begin(self, generation: int) -> None:
        with self._aborting:
            self._generation = generation

    def _abort_groups(self) -> None:
        """End every process group without waiting for the other ranks. NCCL's collectives then return garbage."""
        with self._aborting:
            if dist.is_initialized():
                dist.distributed_c10d._abort_process_group()
            # It counts a group that failed to form too, and every rank must give the next one the same name.
            dist.distributed_c10d._world.group_count = 0
