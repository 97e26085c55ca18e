"""The stage: GPU memory through which objects go to the host. They are hashed there, where nothing else writes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpt_service.format.blocks import Hashes
from ckpt_service.format.part import RankPart
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.gpu.graph import Graph
from ckpt_service.transfer.gpu.headroom import BorrowedMemory
from ckpt_service.transfer.gpu.kernels import as_hashes, kernels_for
from ckpt_service.transfer.host.pool import Pool
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.copy_plan import CopyPlan
from ckpt_service.transfer.save.gpu_reserve import GpuReserve, aligned, places_in
from ckpt_service.transfer.save.graph_cache import GraphCache, GraphSequence, Segments
from ckpt_service.transfer.save.spans import copy_span

# The most objects that a stage holds.
SLOTS = 3


class Places(NamedTuple):
    """Where objects are gathered: by turns in the slots of `memory`, or in `reserve` at the offsets in `reserved`."""

    memory: Tensor
    slot_bytes: int
    reserve: Tensor
    reserved: Mapping[int, int]

    @property
    def slots(self) -> int:
        return len(self.memory) // self.slot_bytes

    @property
    def key(self) -> tuple[Any, ...]:
        """It is equal for places that are the same, and holds no memory."""
        return self.memory.data_ptr(), self.slots, self.slot_bytes, self.reserve.data_ptr(), self.reserved

    def of(self, number: int) -> Tensor:
        if number in self.reserved:
            return self.reserve[self.reserved[number] :]
        return self.memory[number % self.slots * self.slot_bytes :]


class Stage:
    """That of one GPU for one save, on a thread whose current stream there is the side stream."""

    def __init__(self, boundary: Boundary, plan: CopyPlan, places: Places, graphs: GraphCache, pool: Pool) -> None:
        self._boundary = boundary
        self._plan = plan
        self._places = places
        self._graphs = graphs
        self._pool = pool
        self._stream = cuda.side_stream(places.memory.device)
        self._hashed: list[range] = []
        self.reserved = places.reserved.keys()
        self.freed: list[int] = []  # pieces that could not be read, since their memory has been given up
        graphs.sources.move_to(boundary.addresses)
        graphs.found.zero_()

    def set_aside(self) -> None:
        """Enqueue the gathering of the objects that have a place in the reserve."""
        if self.reserved:
            with torch.cuda.device(self._stream.device_index):
                self._replay(self._graphs.setting_aside)

    def send(self, numbers: Sequence[int], buffers: Sequence[int]) -> None:
        """Enqueue the gathering of the other objects among these, and the copy of all to the buffers' addresses."""
        with torch.cuda.device(self._stream.device_index):
            self._replay(self._graphs.sending(numbers, buffers, self._pool.pinning))

    def collect(self, into: Hashes) -> None:
        """Wait for the checksums of the blocks that were gathered since the last call."""
        if self._hashed:
            found = as_hashes(self._graphs.found.cpu())
            while self._hashed:
                blocks = self._hashed.pop()
                into[blocks.start : blocks.stop] = found[blocks.start : blocks.stop]

    def _replay(self, sequence: GraphSequence) -> None:
        for step in sequence.steps:
            if not isinstance(step, Graph):
                self._place_strided(step)
            elif freed := self._boundary.freed(sequence.direct):
                self.freed += freed
                return
            else:
                step.replay(self._stream)
        self._hashed += sequence.blocks

    def _place_strided(self, segments: Segments) -> None:
        for number, segment in segments:
            place = self._places.of(number)
            for source, start, offset, count in self._plan.runs(self._boundary, number, segment):
                if isinstance(source, Tensor):
                    copy_span(place[offset : offset + count], source, start)


class Stages:
    """Opens a rank's stages, save after save. `reserve` is the memory that the user has given besides."""

    def __init__(self, reserve_bytes: int) -> None:
        self.reserve = GpuReserve(reserve_bytes)
        self._memory: dict[torch.device, BorrowedMemory] = {}
        self._graphs: dict[torch.device, tuple[Any, GraphCache]] = {}  # each with all that they depend on

    def open(
        self,
        device: torch.device,
        boundary: Boundary,
        plan: CopyPlan,
        pool: Pool,
        reservable: Sequence[int],
        unseen_bytes: float,
    ) -> Stage | None:
        """Open a stage, if the job can do without any memory. Its peak may yet grow by `unseen_bytes`.

        The last of the `reservable` objects go to the reserve. The last save's graphs hold if no memory has moved.
        """
        places = self._find_places(device, plan.part, reservable, unseen_bytes)
        if places is None:
            return None
        key = plan, self._memory[device].era, places.key
        with torch.cuda.device(device):
            if device not in self._graphs or self._graphs[device][0] != key:
                self._graphs.pop(device, None)  # so that the new tables can take the memory of the old
                addresses = [places.of(number).data_ptr() for number in range(plan.part.object_count)]
                self._graphs[device] = key, GraphCache(device, plan, addresses, places.slots, places.reserved)
            return Stage(boundary, plan, places, self._graphs[device][1], pool)

    def close(self) -> None:
        self.reserve.release()
        self._graphs.clear()

    def _find_places(
        self, device: torch.device, part: RankPart, reservable: Sequence[int], unseen_bytes: float
    ) -> Places | None:
        if not part.object_count or kernels_for(device) is None:
            return None
        slot_bytes = aligned(int(np.diff(part.objects).max()))
        borrowed = self._memory.setdefault(device, BorrowedMemory(device))
        memory = borrowed.take(slot_bytes, min(SLOTS, part.object_count), unseen_bytes)
        reserve = self.reserve.on(device)
        if memory is None:
            if len(reserve) < slot_bytes:
                return None
            memory = reserve[:slot_bytes]
            reserve = reserve[slot_bytes:]
        return Places(memory, slot_bytes, reserve, places_in(len(reserve), part, reservable))
