"""Which of a run's checkpoints a `Keep` retains."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckpt_service.errors import DamageError
from ckpt_service.format import Manifest
from ckpt_service.format.index import INDEX, MAX_INDEX_BYTES, base_in_index
from ckpt_service.options import Keep
from ckpt_service.storage.run import pointers
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.run.marks import Marks, Purpose
from ckpt_service.storage.run.run import Attempt, Run, read_manifest
from ckpt_service.storage.stores import in_parallel


def retained(
    keep: Keep,
    metrics: Mapping[Attempt, Mapping[str, float]],
    lineage: Sequence[Attempt],
    parents: Mapping[Attempt, Attempt | None],
) -> set[Attempt]:
    """Choose among the checkpoints that `metrics` has. `lineage` lists those that lead to the present, newest first.

    Milestones and the best are chosen on every branch, so that no restore costs one.
    """
    newest_first = sorted(metrics, reverse=True)
    kept = set(list(dict.fromkeys([*lineage, *newest_first]))[: keep.last or 1])
    if every := keep.every_steps:
        # A save that was deferred, or a loop that counts in strides, misses the exact multiple.
        for attempt in metrics:
            parent, period = parents[attempt], attempt.step // every
            if (period or attempt.step == 0) and (parent is None or parent.step // every != period):
                kept.add(attempt)
    if keep.best and keep.metric:
        sign = 1 if keep.mode == "min" else -1
        scores = {attempt: sign * metrics[attempt].get(keep.metric, math.nan) for attempt in newest_first}
        scored = [attempt for attempt, score in scores.items() if not math.isnan(score)]
        # With no score at all the metric's name is more likely misspelt than every checkpoint bad.
        kept |= set(sorted(scored, key=scores.__getitem__)[: keep.best]) if scored else scores.keys()
    return kept


class Selection:
    """Finds what is not retained. It leaves alone whatever has no sound manifest, or has a pointer.

    With `drop_branches`, nothing is retained that does not lead to the latest checkpoint.
    """

    def __init__(self, run: Run, keep: Keep, drop_branches: bool = False) -> None:
        self._run, self._keep, self._drop_branches = run, keep, drop_branches
        self.manifests: dict[Attempt, Manifest] = {}

    def surplus(self) -> dict[Attempt, str]:
        """Each with the reason, in the order saved."""
        run, keep = self._run, self._keep
        attempts = run.attempts()
        in_parallel(self._read, [attempt for attempt in attempts if attempt not in self.manifests])
        # Only a checkpoint that is still there can stand in for another.
        self.manifests = present = {item: self.manifests[item] for item in attempts if item in self.manifests}
        lineage = [item for item in run.lineage() if isinstance(item, Attempt) and item in present]
        if not lineage:
            return {}
        metrics = {item: present[item].metrics for item in (lineage if self._drop_branches else present)}
        parents = Ancestry(run, metrics).parents if keep.every_steps else {}
        kept = metrics.keys() if keep.keeps_all else retained(keep, metrics, lineage, parents)
        surplus, current = sorted(present.keys() - kept), set(lineage)
        pointed = set(pointers.attempts(run)) if surplus else set()
        released = ", and Ray Train does not hold it" * bool(pointed)
        return {item: self._reason(item in current) + released for item in surplus if item not in pointed}

    def without_bases(self, going: Mapping[Attempt, str]) -> dict[Attempt, str]:
        """Spare the bases of the checkpoints that stay, and of the saves that are being committed.

        A job commits a whole checkpoint only when no save that names an older base is under way, so the base of such a
        save is the latest checkpoint or the latest's base. That is why a save needs no mark. But a save may have been
        committed since `surplus` looked, and a job that was replaced may yet commit one that has its index.
        """
        if not going:
            return {}
        run, known = self._run, self.manifests
        needed = {manifest.base.attempt for item, manifest in known.items() if manifest.base and item not in going}
        unknown = [item for item in run.attempts() if item not in known]
        marked = Marks(run).on(Purpose.DELETING) if unknown else set()
        needed.update(
            filter(
                None,
                in_parallel(
                    self._base_to_be, [item for item in unknown if item not in marked or run.is_committed(item)]
                ),
            )
        )
        return {item: reason for item, reason in going.items() if item not in needed}

    def _base_to_be(self, attempt: Attempt) -> Attempt | None:
        with suppress(DamageError):
            return self._run.folder_of(attempt).read(INDEX, base_in_index, MAX_INDEX_BYTES)
        return None

    def _reason(self, is_in_lineage: bool) -> str:
        keep = self._keep
        rules = [f"among the last {keep.last}" if keep.last else "the latest"]
        rules += [f"the first after a multiple of {keep.every_steps} steps"] * bool(keep.every_steps)
        rules += [f"among the best {keep.best} by {keep.metric}"] * bool(keep.best)
        if is_in_lineage:
            return f"it is not {', nor '.join(rules)}"
        return "a restore left it behind" + ("" if self._drop_branches else f", and it is not {', nor '.join(rules)}")

    def _read(self, attempt: Attempt) -> None:
        with suppress(DamageError):
            self.manifests[attempt] = read_manifest(self._run.folder_of(attempt))
