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
from ckpt_service.transfer.save.gpu_reserve import GpuReserve, aligned, places_in
from ckpt_service.transfer.save.route import Route
from ckpt_service.transfer.save.scripts import Script, Scripts, Segments
from ckpt_service.transfer.save.spans import copy_span

# The most objects that a stage holds.
SLOTS = 3


class Places(NamedTuple):
    """Where objects are gathered: by turns in the slots of `memory`, or at the offsets in `spare` that `spared` has."""

    memory: Tensor
    slot_bytes: int
    spare: Tensor
    spared: Mapping[int, int]

    @property
    def slots(self) -> int:
        return len(self.memory) // self.slot_bytes

    @property
    def key(self) -> tuple[Any, ...]:
        """It is equal for places that are the same, and holds no memory."""
        return self.memory.data_ptr(), self.slots, self.slot_bytes, self.spare.data_ptr(), self.spared

    def of(self, number: int) -> Tensor:
        if number in self.spared:
            return self.spare[self.spared[number] :]
        return self.memory[number % self.slots * self.slot_bytes :]


class Stage:
    """That of one GPU for one save, on a thread whose current stream there is the side stream."""

    def __init__(self, boundary: Boundary, route: Route, places: Places, scripts: Scripts, pool: Pool) -> None:
        self._boundary = boundary
        self._route = route
        self._places = places
        self._scripts = scripts
        self._pool = pool
        self._stream = cuda.side_stream(places.memory.device)
        self._hashed: list[range] = []
        self.spared = places.spared.keys()
        self.freed: list[int] = []  # pieces that could not be read, since their memory has been given up
        scripts.sources.move_to(boundary.addresses)
        scripts.found.zero_()

    def set_aside(self) -> None:
        """Enqueue the gathering of the spared objects."""
        if self.spared:
            with torch.cuda.device(self._stream.device_index):
                self._play(self._scripts.setting_aside)

    def send(self, numbers: Sequence[int], buffers: Sequence[int]) -> None:
        """Enqueue the gathering of the other objects among these, and the copy of all to the buffers' addresses."""
        with torch.cuda.device(self._stream.device_index):
            self._play(self._scripts.sending(numbers, buffers, self._pool.pinning))

    def collect(self, into: Hashes) -> None:
        """Wait for the checksums of the blocks that were gathered since the last call."""
        if self._hashed:
            found = as_hashes(self._scripts.found.cpu())
            while self._hashed:
                blocks = self._hashed.pop()
                into[blocks.start : blocks.stop] = found[blocks.start : blocks.stop]

    def _play(self, script: Script) -> None:
        for step in script.steps:
            if not isinstance(step, Graph):
                self._place_strided(step)
            elif freed := self._boundary.freed(script.direct):
                self.freed += freed
                return
            else:
                step.replay(self._stream)
        self._hashed += script.blocks

    def _place_strided(self, segments: Segments) -> None:
        for number, segment in segments:
            place = self._places.of(number)
            for source, start, offset, count in self._route.runs(self._boundary, number, segment):
                if isinstance(source, Tensor):
                    copy_span(place[offset : offset + count], source, start)


class Stages:
    """Opens a rank's stages, save after save. `spare` is the memory that the user has given besides."""

    def __init__(self, spare_bytes: int) -> None:
        self.spare = GpuReserve(spare_bytes)
        self._memory: dict[torch.device, BorrowedMemory] = {}
        self._scripts: dict[torch.device, tuple[Any, Scripts]] = {}  # each with all that they depend on

    def open(
        self,
        device: torch.device,
        boundary: Boundary,
        route: Route,
        pool: Pool,
        sparable: Sequence[int],
        unseen_bytes: float,
    ) -> Stage | None:
        """Open a stage, if the job can do without any memory. Its peak may yet grow by `unseen_bytes`.

        The last of the `sparable` objects go to spare memory. The last save's scripts hold if no memory has moved.
        """
        places = self._find_places(device, route.part, sparable, unseen_bytes)
        if places is None:
            return None
        key = route, self._memory[device].era, places.key
        with torch.cuda.device(device):
            if device not in self._scripts or self._scripts[device][0] != key:
                self._scripts.pop(device, None)  # so that the new tables can take the memory of the old
                addresses = [places.of(number).data_ptr() for number in range(route.part.object_count)]
                self._scripts[device] = key, Scripts(device, route, addresses, places.slots, places.spared)
            return Stage(boundary, route, places, self._scripts[device][1], pool)

    def close(self) -> None:
        self.spare.release()
        self._scripts.clear()

    def _find_places(
        self, device: torch.device, part: RankPart, sparable: Sequence[int], unseen_bytes: float
    ) -> Places | None:
        if not part.object_count or kernels_for(device) is None:
            return None
        slot_bytes = aligned(int(np.diff(part.objects).max()))
        borrowed = self._memory.setdefault(device, BorrowedMemory(device))
        memory = borrowed.take(slot_bytes, min(SLOTS, part.object_count), unseen_bytes)
        spare = self.spare.on(device)
        if memory is None:
            if len(spare) < slot_bytes:
                return None
            memory = spare[:slot_bytes]
            spare = spare[slot_bytes:]
        return Places(memory, slot_bytes, spare, places_in(len(spare), part, sparable))
