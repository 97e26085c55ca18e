"""How much more memory this process can take. Linux would grant more, and then kill some process for it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ckpt_service.errors import BudgetError

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
# What the training itself is left with.
_MARGIN_BYTES = 128 << 20
# The limit, the usage, and the fields of memory.stat for what can be reclaimed, in each version of cgroups.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")


def require(nbytes: int, what: str, advice: str, threshold: float = 1.0) -> None:
    """Raise unless the host, and the container if there is one, have that much free below `threshold` of their all."""
    usable = (free - int((1 - threshold) * total) for free, total in _free_and_total())
    free = max(0, min(usable, default=2**63) - _MARGIN_BYTES)
    if nbytes > free:
        raise BudgetError(
            f"{what} needs {nbytes / 1e6:.0f} MB of host memory, and {free / 1e6:.0f} MB is free. {advice}"
        )


def _free_and_total() -> Iterator[tuple[int, int]]:
    with suppress(OSError):
        memory = psutil.virtual_memory()
        yield memory.available, memory.total
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                files = _V1 if controllers else _V2
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield from _free_in(CGROUPS / controllers / group, *files)


def _free_in(group: Path, limit: str, usage: str, caches: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    with suppress(OSError, KeyError, ValueError):  # no such group here, or it has no limit
        total = int((group / limit).read_text())
        free = total - int((group / usage).read_text())
        yield free + sum(map(_fields(group / "memory.stat").__getitem__, caches)), total


def _fields(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
