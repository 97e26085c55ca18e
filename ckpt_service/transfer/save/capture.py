"""One step's state on its way to host memory.

Made on the training thread, which clones what is small and notes the versions of what only an
optimizer step should change. Another thread then copies: first the early pieces, for which `save`
waits, then the late ones, for which only `fence` does.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError, ServiceError, abbreviate
from ckpt_service.format import Name, format_name
from ckpt_service.format.envelope import pack
from ckpt_service.format.part import Part
from ckpt_service.protocol.messages import RankInventory
from ckpt_service.state.pieces import Agreement, Description, bits_of, version_of
from ckpt_service.transfer.host.pool import Pool
from ckpt_service.transfer.save.catalog import Catalog
from ckpt_service.transfer.save.fingerprint import fingerprints
from ckpt_service.transfer.save.packing import Packer, Sink
from ckpt_service.transfer.save.spare import Spare

# Up to this much is cloned where it is, so that `save` need not wait for it to be copied.
CLONE_BYTES = 8 << 20
# A version goes up only when a write ends. So versions are read when the training thread next calls
# us, or else after as long as a write that overlapped the copy can have lasted.
_WRITE_S = 0.5
_DEVICE = attrgetter("device")
_NBYTES, _KIND = attrgetter("nbytes"), attrgetter("device", "dtype")
_COMPARED = (Agreement.EXPECTED, Agreement.REQUIRED)


class Capture:
    """Copies one description. `is_poisoned` turns true before an abort, after which tensors may hold garbage."""

    def __init__(
        self, description: Description, overlap: bool, is_poisoned: Callable[[], bool], catalog: Catalog, spare: Spare
    ) -> None:
        self._description, self._is_poisoned, self._catalog, self._spare = description, is_poisoned, catalog, spare
        self._pieces, self._tensors, guarded = description.pieces, description.tensors, description.guarded
        self._late = [at for at, owner in enumerate(guarded) if overlap and owner is not None]
        self._clones: list[tuple[list[int], Tensor]] = []
        self._early = self._clone_smallest([at for at, owner in enumerate(guarded) if not overlap or owner is None])
        # A write to a DTensor or a flat parameter shows in its version, and one to its shard in the shard's.
        self._watched = [item for held in (self._tensors, guarded) for item in map(held.__getitem__, self._late)]
        self._versions = list(map(version_of, self._watched))
        devices = {device for device in set(map(_DEVICE, self._tensors)) if device.type == "cuda"}
        self._ready = {device: torch.cuda.current_stream(device).record_event() for device in devices}
        self.cuda_device = next(iter(devices), None)
        self._early_copied = threading.Event()
        self._enqueued = threading.Event()
        self._landed: dict[torch.device, torch.cuda.Event] = {}
        self._copied = threading.Event()
        self._judged = threading.Event()
        if not self._early:
            self._early_copied.set()
        self._waiters = 0
        self._lock = threading.Lock()
        self._error: CheckpointError | None = None

    # On the training thread

    def wait_early(self, timeout_s: float) -> None:
        self._wait(self._early_copied, timeout_s)

    def fence(self, timeout_s: float) -> None:
        """Wait until the live state may change: it has been copied, or the save will fail."""
        if not self._error:
            self._wait(self._copied, timeout_s)
            self._judge()

    def fence_streams(self, timeout_s: float) -> list[tuple[torch.cuda.Event, torch.cuda.Event]]:
        """Make the current streams wait for the copy, so that this thread can run ahead.

        Returns events from before and after each such wait.
        """
        if self._ready and torch.cuda.is_current_stream_capturing():
            self.fence(timeout_s)
        if self._error:
            return []
        self._wait(self._enqueued, timeout_s)
        self._judge()
        waits = []
        for device, landed in () if self._copied.is_set() else self._landed.items():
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
        self.poll()

    def poll(self) -> None:
        if self._copied.is_set():
            self._judge()

    def cancel(self, error: CheckpointError) -> None:
        """Fail the save, unless it is staged already."""
        with self._lock:
            if not self._judged.is_set():
                self._error = self._error or error
                self._judged.set()

    # On the copying thread

    def inventory(self) -> RankInventory:
        return self._catalog.inventory(self._description)

    def copy(self, writes: bytes, pool: Pool, open_sink: Callable[[Part], Sink]) -> tuple[dict[Name, bytes], bytes]:
        """Copy the pieces that this rank `writes`. Returns its values and digests once the save is staged."""
        began = time.monotonic()
        streams = {device: pool.side_stream(device) for device in self._ready}
        for device, stream in streams.items():
            torch.cuda.set_stream(stream)
            stream.wait_event(self._ready[device])
        cloned = self._split_clones()
        late, early = ([at for at in group if writes[at]] for group in (self._late, self._early))
        offsets, nbytes, table = self._catalog.layout(early + late + [at for at in cloned if writes[at]], self._tensors)
        part = Part.plan(nbytes, pool.buffer_bytes, table)
        packer = Packer(open_sink(part), streams, self._is_paced)
        try:
            digests = self._digests(self._early)
            for at in early:
                packer.add(self._tensors[at], offsets[at])
            if self._early:
                packer.wait()
            self._early_copied.set()
            digests += self._digests(self._late + cloned)
            spared = self._spare.take_last([self._tensors[at] for at in late])
            direct = len(late) - len(spared)
            for at in late[:direct]:
                packer.add(self._tensors[at], offsets[at])
            self._landed = {device: stream.record_event() for device, stream in streams.items()}
            self._enqueued.set()
            packer.wait()
            self._copied.set()
            for at, tensor in zip(late[direct:], spared, strict=True):
                packer.add(tensor, offsets[at])
            for members, clone in self._clones:
                # Each optimizer's step counters are one copy, not hundreds.
                whole = [(members[0], clone)] if all(writes[at] for at in members) else []
                for at, tensor in whole or [(at, self._tensors[at]) for at in members if writes[at]]:
                    packer.add(tensor, offsets[at])
            packer.wait()
        finally:
            # The keeper lends these buffers again once it hears of a failure.
            packer.synchronize()
        # Only now has the device finished all that came before the copy, which the CPU may have run ahead of.
        self._check_poison()
        self._judged.wait(max(_WRITE_S, time.monotonic() - began) if self._late else 0)
        self._judge()
        if self._error:
            raise self._error
        values = self._description.values
        digests += [
            (name, (), value.digest, value.agreement is Agreement.REQUIRED)
            for name, value in values.items()
            if value.digest
        ]
        flags = writes[len(writes) - len(values) :]
        stored = {name: value.data for flag, (name, value) in zip(flags, values.items(), strict=True) if flag}
        return stored, pack(digests)

    def release(self) -> None:
        """The copy is over, one way or another: let go of the live memory, and of whoever waits."""
        with self._lock:
            self._judged.set()
            self._description = Description(self._description.world_size)
            self._pieces, self._tensors, self._clones, self._watched = [], [], [], []
        for event in (self._early_copied, self._enqueued, self._copied):
            event.set()

    def _clone_smallest(self, early: list[int]) -> list[int]:
        """Clone pieces with one kernel for each dtype. Returns those that are left."""
        tensors = list(map(self._tensors.__getitem__, early))
        if any(map(Tensor.is_conj, tensors)) or any(map(Tensor.is_neg, tensors)):
            for at in early:
                self._tensors[at] = self._tensors[at].resolve_conj().resolve_neg()
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        left: list[int] = []
        budget = CLONE_BYTES
        for nbytes, at, kind in sorted(zip(map(_NBYTES, tensors), early, map(_KIND, tensors), strict=True)):
            budget -= nbytes
            (groups[kind] if budget >= 0 else left).append(at)
        for (_, dtype), members in groups.items():
            group: Iterable[Tensor] = map(self._tensors.__getitem__, members)
            if dtype not in (torch.float32, torch.int64):
                group = map(bits_of, group)
            self._clones.append((members, _joined(list(group))))
        return left

    def _split_clones(self) -> list[int]:
        for members, clone in self._clones:
            for at, view in zip(members, clone.split([self._tensors[at].numel() for at in members]), strict=True):
                self._tensors[at] = view
        return [at for members, _ in self._clones for at in members]

    def _digests(self, group: Sequence[int]) -> list[tuple[Name, tuple[Any, ...], int, bool]]:
        if self._description.world_size == 1:
            return []
        compared = [at for at in group if self._pieces[at].agreement in _COMPARED]
        found = zip(
            map(self._pieces.__getitem__, compared), fingerprints([self._tensors[at] for at in compared]), strict=True
        )
        return [(piece.name, piece.region, digest, piece.agreement is Agreement.REQUIRED) for piece, digest in found]

    def _check_poison(self) -> None:
        if self._is_poisoned():
            raise ServiceError("its step overlapped a failure")

    def _is_paced(self) -> bool:
        self._check_poison()
        if self._error:
            raise self._error
        return not self._waiters

    def _wait(self, event: threading.Event, timeout_s: float) -> None:
        self._waiters += 1
        try:
            if not event.wait(timeout_s):
                self.cancel(
                    CheckpointError(
                        f"it held training up for {timeout_s:g} s, waiting for other ranks or for free buffers. "
                        "Storage is too slow for this rate of saves, or for this Staging(host_bytes=...)"
                    )
                )
        except BaseException:
            self.cancel(CheckpointError("it was interrupted while its shard was being copied"))
            raise
        finally:
            self._waiters -= 1

    def _judge(self) -> None:
        with self._lock:
            if not self._judged.is_set():
                now = list(map(version_of, self._watched))
                if now != self._versions:
                    pairs = zip(self._late * 2, self._versions, now, strict=True)
                    changed = dict.fromkeys(format_name(self._pieces[at].name) for at, was, new in pairs if was != new)
                    self._error = CheckpointError(
                        f"{abbreviate(changed)} changed outside optimizer.step while being copied. Call fence() before "
                        "such a change, or use Staging(overlap=False)"
                    )
                self._judged.set()


def _joined(tensors: list[Tensor]) -> Tensor:
    if not any(map(Tensor.dim, tensors)):
        return torch.stack(tensors)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
