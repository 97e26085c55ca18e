"""Which of a run's checkpoints a `Keep` retains, and removing the others."""

import math
from collections.abc import Sequence
from contextlib import suppress

from ckpt_service.errors import DamageError
from ckpt_service.format.manifest import Manifest
from ckpt_service.options import Keep
from ckpt_service.storage import pointers
from ckpt_service.storage.run import Attempt, Run, read_manifest
from ckpt_service.storage.store import in_parallel
from ckpt_service.storage.writer import Writer


def retained(keep: Keep, lineage: Sequence[tuple[Attempt, Manifest]]) -> set[Attempt]:
    """`lineage` has the committed checkpoints that lead to the present, newest first."""
    kept = {attempt for attempt, _ in lineage[: keep.last or 1]}
    if keep.every_steps:
        # A save that was put off, or a loop that counts in strides, misses the exact multiple.
        first_in = {manifest.step // keep.every_steps: attempt for attempt, manifest in lineage}
        kept |= {attempt for period, attempt in first_in.items() if period or attempt.step == 0}
    if keep.best and keep.metric:
        sign = 1 if keep.mode == "min" else -1
        scores = {attempt: sign * manifest.metrics.get(keep.metric, math.nan) for attempt, manifest in lineage}
        scored = [attempt for attempt, score in scores.items() if not math.isnan(score)]
        # With no score at all the metric's name is more likely misspelt than every checkpoint bad.
        kept |= set(sorted(scored, key=scores.__getitem__)[: keep.best]) if scored else scores.keys()
    return kept


class Selection:
    """What a `Keep` does not retain. It leaves alone whatever has no sound manifest, or has a pointer."""

    def __init__(self, run: Run, keep: Keep) -> None:
        self._run, self._keep = run, keep
        self.manifests: dict[Attempt, Manifest] = {}

    def surplus(self) -> list[Attempt]:
        run = self._run
        attempts = run.attempts()
        in_parallel(self._read, [attempt for attempt in attempts if attempt not in self.manifests])
        # Only a checkpoint that is still there can stand in for another.
        self.manifests = present = {item: self.manifests[item] for item in attempts if item in self.manifests}
        lineage = [(item, present[item]) for item in run.lineage() if isinstance(item, Attempt) and item in present]
        if self._keep.keeps_all or not lineage:
            return []
        return sorted(present.keys() - retained(self._keep, lineage) - set(pointers.attempts(run)))

    def _read(self, attempt: Attempt) -> None:
        with suppress(DamageError):
            self.manifests[attempt] = read_manifest(self._run.folder_of(attempt))


class Retention:
    """For the run's writer, one pass at a time."""

    def __init__(self, writer: Writer, keep: Keep) -> None:
        self._writer, self._selection = writer, Selection(writer.run, keep)
        self._withdrawn: set[Attempt] = set()

    def withdraw(self) -> None:
        """Delete the manifests of what is not retained. That is quick, and ends their life as checkpoints."""
        for attempt in self._selection.surplus():
            self._writer.withdraw(attempt)
            del self._selection.manifests[attempt]
            self._withdrawn.add(attempt)

    def clear(self) -> None:
        """Delete the data of what was withdrawn."""
        for attempt in sorted(self._withdrawn):
            self._writer.clear(attempt)
            self._withdrawn.discard(attempt)
