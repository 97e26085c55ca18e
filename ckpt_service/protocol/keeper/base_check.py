"""Checking the base that an incremental save leans on. Nothing else reads it until a restore needs it."""

import itertools

from ckpt_service.format.part import MAX_PART_BYTES, RankPart, part_name
from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.storage.stores import Folder, in_parallel

# Each rank rereads this much of its stream at each save, and so all of it in time.
REREAD_BYTES = 64 << 20
_WINDOW_BYTES = 8 << 20


class BaseCheck:
    """Serves one rank's keeper."""

    def __init__(self) -> None:
        self._base = ""
        self._turns = itertools.count()

    def check(self, base: Folder, rank: int) -> None:
        """Check the size of each of the rank's files, and the next stretch of their bytes. Raises DamageError."""
        stream = RankStream(base, rank, base.read(part_name(rank), RankPart.decode, MAX_PART_BYTES))
        in_parallel(stream.check_size, range(stream.part.object_count))
        if base.url != self._base:
            self._base = base.url
            self._turns = itertools.count()
        windows = list(itertools.pairwise(stream.part.windows(_WINDOW_BYTES)))
        left_bytes = min(REREAD_BYTES, stream.size)
        while left_bytes > 0:
            start, end = windows[next(self._turns) % len(windows)]
            stream.read(start, end)
            left_bytes -= end - start
