"""Judging a step that takes too long, from one look at all ranks after another.

Time alone ends nothing: the first evaluation may be as long as it likes. A job hangs if nothing in it moves, and how
long it must stand still before it is ended depends on how surely that is a fault.
"""

import math
from collections import Counter
from collections.abc import Sequence

from ckpt_service.protocol.messages.hangs import Condition, Look, Place

# For ranks that have no reason to stand still while the others wait for them.
SURE_S = 10.0
# For rank 0, which often works alone, and for a rank that uses the CPU.
DOUBTFUL_S = 300.0
ALIKE_S = 600.0
# Less than these is what our own threads and Ray's use.
_BUSY_CORES = 0.1
_MOVED_IO_BYTES = 1 << 20
_MOVED_MEMORY_BYTES = 32 << 20
# One move may be the last upload's. After more, the step is long work, in which a pause means little.
_MOVES_OF_WORK = 2


class Stall:
    def __init__(self) -> None:
        self.looks: Sequence[Look] = ()  # by rank
        self.suspects: list[int] = []  # the ranks that differ from the rest. It is empty if all are alike.
        self.busy: set[int] = set()  # the ranks that have used the CPU while they stood still
        self.still_s = 0.0
        self._at_s = 0.0
        self._moves = 0

    def on_looks(self, looks: Sequence[Look], at_s: float) -> None:
        before = self.looks
        earlier_suspects = self.suspects
        passed_s = at_s - self._at_s
        self.looks = looks
        self.suspects = suspects_among(looks)
        self._at_s = at_s
        watched = set(self._watched)
        has_moved = not before or self.suspects != earlier_suspects
        for rank, (earlier, look) in enumerate(zip(before, looks, strict=False)):
            has_moved = has_moved or _has_moved(earlier, look, rank in watched)
            if look.usage.cpu_s - earlier.usage.cpu_s > _BUSY_CORES * passed_s:
                self.busy.add(rank)
        if has_moved:
            if before:
                self._moves += 1
            self.still_s = 0.0
            self.busy.clear()
        else:
            self.still_s += passed_s

    @property
    def is_excused(self) -> bool:
        """Whether it is in a compile, a wait of ours or a debugger, or cannot be judged."""
        watched = [self.looks[rank] for rank in self._watched]
        if any(look.condition is Condition.UNSEEN for look in self.looks):
            return True
        if all(look.condition is Condition.SILENT for look in self.looks):
            return True
        if any(look.is_in_our_wait or look.place in (Place.COMPILER, Place.OUTSIDE) for look in watched):
            return True
        # A rank that has gone on to a collective is not to blame for the others' long save or slow dataset.
        # Nor are most ranks for that of a few, even if they wait in a way that we do not know.
        held_up = sum(look.is_in_our_wait for look in self.looks)
        return held_up > 0 and (2 * held_up < len(self.looks) or all(look.is_waiting for look in watched))

    @property
    def is_busy(self) -> bool:
        """Whether a rank that may be the cause uses the CPU. One that waits for NCCL does so too, and is left out."""
        return any(rank in self.busy and not self.looks[rank].is_waiting for rank in self._watched)

    def patience_s(self, is_step_stored: bool) -> float:
        """Say how long it must stand still before it may be ended. A job that has stored its step may have finished."""
        if self.is_excused:
            return math.inf
        if self.suspects:
            return max(self._patience_with(rank, is_step_stored) for rank in self.suspects)
        if any(look.condition is Condition.STOPPED for look in self.looks):
            return math.inf  # somebody has suspended the job
        if all(look.is_waiting for look in self.looks):
            return ALIKE_S
        if self.is_busy or is_step_stored:
            return math.inf
        return ALIKE_S

    @property
    def _watched(self) -> Sequence[int]:
        return self.suspects or range(len(self.looks))

    def _patience_with(self, rank: int, is_step_stored: bool) -> float:
        look = self.looks[rank]
        holds_gil = look.condition is Condition.HOLDS_GIL
        is_busy = rank in self.busy
        if look.condition is Condition.STOPPED:
            return SURE_S
        sure_s = SURE_S
        if self._moves >= _MOVES_OF_WORK:
            sure_s = DOUBTFUL_S
        if holds_gil and not is_busy:
            return sure_s
        if look.condition is Condition.SILENT or look.is_waiting:
            return DOUBTFUL_S
        if rank == 0:
            if is_busy or is_step_stored:
                return math.inf
            return DOUBTFUL_S
        if is_busy and not holds_gil:
            return DOUBTFUL_S
        return sure_s


def suspects_among(looks: Sequence[Look]) -> list[int]:
    """Find the ranks that hold the others up. Each test counts only if it picks some ranks, and not all."""
    ranks = range(len(looks))
    commonest, count = Counter(look.digest for look in looks).most_common(1)[0]
    has_majority = 2 * count > len(looks)
    odd = {rank for rank in ranks if has_majority and looks[rank].digest != commonest}
    frozen = {rank for rank in ranks if looks[rank].condition in (Condition.STOPPED, Condition.SILENT)}
    not_waiting = {rank for rank in ranks if not looks[rank].is_waiting}
    holding_gil = {rank for rank in ranks if looks[rank].condition is Condition.HOLDS_GIL}
    # Most ranks may be in a wait that we do not know for one, and that may even hold the GIL.
    for found in (frozen, not_waiting & odd, not_waiting, absentees(looks), odd, holding_gil):
        if 0 < len(found) < len(looks):
            return sorted(found)
    return []


def absentees(looks: Sequence[Look]) -> set[int]:
    """Find the ranks that have not entered a collective in which others of their group wait."""
    awaited: dict[str, int] = {}
    for look in looks:
        for one in look.collectives:
            awaited[one.group] = max(awaited.get(one.group, 0), one.awaited_number)
    return {
        rank for rank, look in enumerate(looks) if any(one.entered < awaited[one.group] for one in look.collectives)
    }


def _has_moved(before: Look, look: Look, is_watched: bool) -> bool:
    if before.collectives and look.collectives and before.collectives != look.collectives:
        return True
    if look.is_waiting and not is_watched:
        return False  # it may be polling
    if (before.condition, before.digest) != (look.condition, look.digest):
        return True
    io_bytes = look.usage.io_bytes - before.usage.io_bytes
    memory_bytes = look.usage.memory_bytes - before.usage.memory_bytes
    return io_bytes > _MOVED_IO_BYTES or memory_bytes > _MOVED_MEMORY_BYTES
