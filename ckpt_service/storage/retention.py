"""Which of a run's checkpoints a `Keep` retains, and removing the others."""

import math
from collections.abc import Sequence

from ckpt_service.errors import DamageError
from ckpt_service.format.manifest import Manifest
from ckpt_service.options import Keep
from ckpt_service.storage.run import Attempt, read_manifest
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


class Retention:
    """For the run's writer, one pass at a time. It leaves alone whatever has no sound manifest."""

    def __init__(self, writer: Writer, keep: Keep) -> None:
        self._writer, self._keep = writer, keep
        self._manifests: dict[Attempt, Manifest] = {}
        self._withdrawn: set[Attempt] = set()

    def withdraw(self) -> None:
        """Delete the manifests of what is not retained. That is quick, and ends their life as checkpoints."""
        run = self._writer.run
        attempts = run.attempts()
        in_parallel(self._read, [attempt for attempt in attempts if attempt not in self._manifests])
        # Only a checkpoint that is still there can stand in for another.
        present = {attempt: self._manifests[attempt] for attempt in attempts if attempt in self._manifests}
        lineage = [(item, present[item]) for item in run.lineage() if isinstance(item, Attempt) and item in present]
        for attempt in sorted(present.keys() - retained(self._keep, lineage)) if lineage else ():
            self._writer.withdraw(attempt)
            del self._manifests[attempt]
            self._withdrawn.add(attempt)

    def clear(self) -> None:
        """Delete the data of what was withdrawn."""
        for attempt in sorted(self._withdrawn):
            self._writer.discard(attempt)
            self._withdrawn.discard(attempt)

    def _read(self, attempt: Attempt) -> None:
        try:
            self._manifests[attempt] = read_manifest(self._writer.run.folder_of(attempt))
        except DamageError:
            return
