"""Whether a save has diverged: whether a tensor holds NaN or an infinity that held none in the last good one.

The ranks bring what they have seen when they join. So saves are judged in order, whichever upload ends first.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from ckpt_service.format import Name, TensorInfo, format_name
from ckpt_service.format.index import Findings, Index, decode_layout
from ckpt_service.format.layout import Layout
from ckpt_service.protocol.messages.saving import Sightings

# A manifest names this many of the tensors.
NAMED = 5


class Judgement(NamedTuple):
    findings: Findings = Findings()
    diverged: tuple[str, ...] = ()  # as in the manifest


class _Reference(NamedTuple):
    """The last good checkpoint or snapshot."""

    layout: Layout | bytes | None = None  # None if there is none, or if it was not checked
    not_finite: frozenset[Name] = frozenset()

    def tensors(self) -> Mapping[Name, TensorInfo]:
        if isinstance(self.layout, bytes):
            return decode_layout(self.layout).tensors
        if self.layout:
            return self.layout.tensors
        return {}


class Divergence:
    """Judges a job's saves. It calls `read_last_good` only when it has to, since a start or a restore."""

    def __init__(self, check_finite: bool, read_last_good: Callable[[], Awaitable[Index | None]]) -> None:
        self._check_finite = check_finite
        self._read_last_good = read_last_good
        self._reference: _Reference | None = None

    def on_restore(self) -> None:
        self._reference = None

    async def judge(self, layout: bytes, encoded: Sequence[bytes]) -> Judgement:
        """Judge the save that is beginning, by each rank's `Sightings`."""
        if any(encoded):
            sightings = await asyncio.to_thread(Sightings.merged, encoded)
        else:
            sightings = Sightings()
        not_finite = tuple(dict.fromkeys(name for name, _ in sightings.not_finite))
        recorded = not_finite if self._check_finite else None
        findings = Findings(recorded, tuple(sightings.varying))
        if not_finite:
            reference = self._reference or _reference_in(await self._read_last_good())
            self._reference = reference
            new = [(name, is_trained) for name, is_trained in sightings.not_finite if name not in reference.not_finite]
            if new and (diverged := await asyncio.to_thread(_diverged, new, layout, reference)):
                return Judgement(findings, tuple(map(format_name, diverged[:NAMED])))
        self._reference = _Reference(layout, frozenset(not_finite))
        return Judgement(findings)


def _reference_in(index: Index | None) -> _Reference:
    if index is None or index.findings.not_finite is None:
        return _Reference()
    return _Reference(index.layout, frozenset(index.findings.not_finite))


def _diverged(new: list[tuple[Name, bool]], layout: bytes, reference: _Reference) -> list[Name]:
    """Pick those that are trained, or were finite in the same dtype and shape. Another may be a new mask."""
    before = reference.tensors()
    present = decode_layout(layout).tensors
    known = {name for name, _ in new if name in before and before[name][:3] == present[name][:3]}
    found = known | {name for name, is_trained in new if is_trained}
    return [name for name in present if name in found]
