"""One boundary's state on its way to host memory.

A thread of the save's own copies first the early pieces, for which `save` waits, and then the late ones, for which only
the next optimizer step does. What it has copied must match the boundary's checksums, or the save is spoiled.
"""

import threading
from collections.abc import Callable, Mapping

import torch

from ckpt_service.errors import CheckpointError, ServiceError, SpoiledError, abbreviate, as_checkpoint_error
from ckpt_service.format import Name, format_name
from ckpt_service.format.part import RankPart
from ckpt_service.format.regions import Mask
from ckpt_service.protocol.messages.saving import RankInventory, Staged, Ticket, Tier
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.host.pool import Pool
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.catalog import Catalog
from ckpt_service.transfer.save.copy_plan import CopyPlan
from ckpt_service.transfer.save.packing import Packer, Sink
from ckpt_service.transfer.save.stage import Stage, Stages


class Capture:
    """Copies one boundary. `is_poisoned` turns true before an abort, after which tensors may hold garbage.

    Training beside the copy may need `unseen_bytes` more of a GPU's memory than it ever has.
    """

    def __init__(
        self,
        boundary: Boundary,
        is_late: Mask,
        is_poisoned: Callable[[], bool],
        catalog: Catalog,
        stages: Stages,
        unseen_bytes: float = 0,
    ) -> None:
        self._boundary: Boundary | None = boundary
        self._is_poisoned = is_poisoned
        self._catalog = catalog
        self._stages = stages
        self._unseen_bytes = unseen_bytes
        self._is_early = ~is_late
        self._is_late = is_late.copy()
        self._is_early[boundary.geometry.cloned] = False
        self._is_late[boundary.geometry.cloned] = False
        self.cuda_device = next(iter(boundary.reached), None)
        self.spoiled: list[Name] = []
        self._early_copied = threading.Event()
        self._enqueued = threading.Event()
        self._landed: dict[torch.device, torch.cuda.Event] = {}
        self._copied = threading.Event()
        if not self._is_early.any():
            self._early_copied.set()
        self._waiters = 0
        self._error: CheckpointError | None = None

    # On the training thread

    def wait_early(self, timeout_s: float) -> None:
        self._wait(self._early_copied, timeout_s)

    def fence(self, timeout_s: float) -> None:
        """Wait until the live state may change: it has been copied, or the save will fail."""
        if not self._error:
            self._wait(self._copied, timeout_s)

    def fence_streams(self, timeout_s: float) -> list[tuple[torch.cuda.Event, torch.cuda.Event]]:
        """Make the current streams wait for the copy, so that this thread can run ahead.

        Returns events from before and after each such wait.
        """
        if self.cuda_device and torch.cuda.is_current_stream_capturing():
            self.fence(timeout_s)
        if self._error:
            return []
        self._wait(self._enqueued, timeout_s)
        if self._copied.is_set():
            return []
        waits = []
        for device, landed in self._landed.items():
            stream = torch.cuda.current_stream(device)
            before = stream.record_event(torch.cuda.Event(enable_timing=True))
            stream.wait_event(landed)
            waits.append((before, stream.record_event(torch.cuda.Event(enable_timing=True))))
        return waits

    def hurry(self, timeout_s: float | None) -> None:
        """Wait for the copy without pacing it. Unlike with `fence`, the save goes on after a timeout."""
        self._waiters += 1
        try:
            self._copied.wait(timeout_s)
        finally:
            self._waiters -= 1

    # On the copying thread

    def inventory(self) -> RankInventory:
        assert self._boundary
        return self._catalog.inventory(self._boundary.description)

    def rank_specific_digests(self) -> bytes:
        assert self._boundary
        return self._boundary.rank_specific_digests()

    def sightings(self) -> bytes:
        assert self._boundary
        return self._catalog.value_monitor.sightings(self._boundary).encode()

    def copy(
        self,
        ticket: Ticket,
        pool: Pool,
        open_sink: Callable[[Mapping[Tier, RankPart]], Sink],
        on_sound: Callable[[], object],
    ) -> Staged:
        """Copy the pieces that this rank writes. `on_sound` is called as soon as no write can spoil them any more."""
        boundary = self._boundary
        assert boundary
        arrangement = self._catalog.arrange(boundary, ticket, self._is_early, pool.buffer_bytes)
        plan = arrangement.plan
        part = arrangement.part
        if not self._is_early[plan.pieces[: len(part.keys)]].any():
            self._early_copied.set()
        sink = open_sink(arrangement.parts)
        early, late, private = self._sorted(plan, sink.wanted)
        streams = {device: cuda.side_stream(device) for device in boundary.reached}
        try:
            stages = self._open_stages(boundary, plan, late, pool)
            reserved = {number for stage in stages.values() for number in stage.reserved}
            packer = Packer(boundary, plan, part, sink, stages, self._is_paced)
            self._copy_early(packer, early)
            for stage in stages.values():
                stage.set_aside()
            packer.add([number for number in late if number not in reserved])
            self._landed = {device: stream.record_event() for device, stream in streams.items()}
            self._enqueued.set()
            self._check(packer.spoiled())
            on_sound()
            self._copied.set()
            if rest := sorted([*reserved, *private]):
                packer.add(rest)
                self._check(packer.spoiled())
        finally:
            # The keeper lends these buffers again once it hears of a failure.
            for stream in streams.values():
                stream.synchronize()
        values = boundary.description.values
        flags = ticket.writes[len(ticket.writes) - len(values) :]
        stored = {name: value.data for flag, (name, value) in zip(flags, values.items(), strict=True) if flag}
        return Staged(stored, boundary.replica_digests(), arrangement.base_bytes, arrangement.unchanged_bytes)

    def release(self) -> None:
        """The copy is over, one way or another: let go of the live memory, and of whoever waits."""
        self._boundary = None
        for event in (self._early_copied, self._enqueued, self._copied):
            event.set()

    def _open_stages(
        self, boundary: Boundary, plan: CopyPlan, late: list[int], pool: Pool
    ) -> dict[torch.device, Stage]:
        """Go over to each GPU's side stream, from the boundary on, and open a stage where there is room for one."""
        stages = {}
        for device, reached in boundary.reached.items():
            stream = cuda.side_stream(device)
            torch.cuda.set_stream(stream)
            stream.wait_event(reached)
            elsewhere = plan.objects_with(self._is_late & ~plan.geometry.lies_on(device))
            reservable = [number for number in late if number not in elsewhere]
            if stage := self._stages.open(device, boundary, plan, pool, reservable, self._unseen_bytes):
                stages[device] = stage
        return stages

    def _sorted(self, plan: CopyPlan, wanted: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Sort objects into those with early pieces, those with late ones, and those whose sources are our own."""
        with_early = plan.objects_with(self._is_early)
        with_late = plan.objects_with(self._is_late)
        early = []
        late = []
        private = []
        for number in wanted:
            if number in with_early:
                early.append(number)
            elif number in with_late:
                late.append(number)
            else:
                private.append(number)
        return early, late, private

    def _copy_early(self, packer: Packer, numbers: list[int]) -> None:
        packer.add(numbers)
        if not self._early_copied.is_set():
            packer.wait()
            self._early_copied.set()

    def _check(self, spoiled: list[int]) -> None:
        # Only now has the device finished all that came before the copy, which the CPU may have run ahead of.
        self._is_paced()
        if spoiled and self._boundary:
            self.spoiled = [self._boundary.description.pieces[at].name for at in spoiled]
            names = abbreviate(map(format_name, self.spoiled))
            raise SpoiledError(f"{names} changed outside optimizer.step while being copied")

    def _is_paced(self) -> bool:
        if self._is_poisoned():
            raise ServiceError("its step overlapped a failure")
        if self._error:
            raise as_checkpoint_error(self._error)  # a copy, so that it holds on to no frame and its stage
        return not self._waiters

    def _wait(self, event: threading.Event, timeout_s: float) -> None:
        self._waiters += 1
        try:
            if not event.wait(timeout_s):
                self._error = self._error or CheckpointError(
                    f"it held training up for {timeout_s:g} s, waiting for other ranks or for free buffers. "
                    "Storage is too slow for this rate of saves, or for this Staging(host_bytes=...)"
                )
        except BaseException:
            self._error = self._error or CheckpointError("it was interrupted while its shard was being copied")
            raise
        finally:
            self._waiters -= 1
