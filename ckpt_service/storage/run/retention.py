"""Which of a run's checkpoints stay. Only good ones count for the rules of a `Keep`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckpt_service.errors import DamageError
from ckpt_service.format import Manifest, Origin
from ckpt_service.format.index import INDEX, MAX_INDEX_BYTES, base_in_index
from ckpt_service.options import Keep
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import pins, pointers, skips
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.run.standing import Standings
from ckpt_service.storage.stores import in_parallel

# A framework that picks its own best checkpoint gives each this metric: its step if it is the best so far, or else -1.
BEST_MARK = "trainer_best_step"

_LEFT_BEHIND = "a restore left it behind"


def score_of(keep: Keep, metrics: Mapping[str, float]) -> float:
    """Give a number that is lowest for the best checkpoint, and NaN for one that lacks the metric."""
    value = metrics.get(keep.metric or "", math.nan)
    if keep.mode == "min":
        return value
    return -value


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
            parent = parents[attempt]
            period = attempt.step // every
            if (period or attempt.step == 0) and (parent is None or parent.step // every != period):
                kept.add(attempt)
    if keep.best and keep.metric:
        scores = {attempt: score_of(keep, metrics[attempt]) for attempt in newest_first}
        # A step that was saved twice with one score takes one place.
        places = {(item.step, scores[item]): item for item in reversed(newest_first) if not math.isnan(scores[item])}
        scored = sorted(places.values(), reverse=True)
        # With no score at all the metric's name is more likely misspelt than every checkpoint bad.
        is_misspelt = not scored and not any(BEST_MARK in found for found in metrics.values())
        if is_misspelt:
            kept.update(scores)
        else:
            kept.update(sorted(scored, key=scores.__getitem__)[: keep.best])
    return kept


class Selection:
    """Finds what does not stay. `Keep`, `prune` and the plug-ins delete no other checkpoint.

    It leaves alone whatever is damaged, is pinned or has a pointer. With `drop_branches`, nothing else stays that does
    not lead to the latest checkpoint. Of the safety saves, the newest `safety_saves` stay.
    """

    def __init__(
        self, run: Run, keep: Keep, drop_branches: bool = False, check_finite: bool = True, safety_saves: int = 1
    ) -> None:
        self._run = run
        self._keep = keep
        self._drop_branches = drop_branches
        self._check_finite = check_finite
        self._safety_saves = safety_saves
        self.manifests: dict[Attempt, Manifest] = {}
        self.damaged: set[Attempt] = set()  # that the caller knows of, with or without a mark
        # As of the last call of `surplus`:
        self.infos: dict[Attempt, CheckpointInfo] = {}
        self.last_good: Attempt | None = None

    def surplus(self) -> dict[Attempt, str]:
        """Each with the reason, in the order saved."""
        run = self._run
        attempts = run.attempts()
        # Only a checkpoint that is still there can stand in for another.
        self.manifests = {item: self.manifests[item] for item in attempts if item in self.manifests}
        standings = Standings(run, self._check_finite, self.manifests)
        standings.damaged.update(self.damaged)
        infos = standings.among(attempts)
        self.infos = infos
        lineage = [item for item in run.lineage() if isinstance(item, Attempt) and item in infos]
        good_lineage = [item for item in lineage if infos[item].is_good]
        self.last_good = next(iter(good_lineage), None)

        diverged = [item for item, info in infos.items() if info.diverged and not info.damaged]
        going = dict.fromkeys(diverged[:-1], "a newer one has diverged too")
        if good_lineage:
            good = [item for item, info in infos.items() if info.is_good]
            going |= self._unwanted(good, good_lineage)
        if good_lineage and self._drop_branches:
            going |= {item: _LEFT_BEHIND for item in infos.keys() - set(lineage) if not infos[item].damaged}
        if not going:
            return {}
        pointed = pointers.held(run)
        released = ""
        if pointed:
            released = ", and Ray does not hold it"
        staying = pointed | pins.attempts(run) | set(lineage[:1])
        if (skip := skips.since(run, self.last_good)) and isinstance(skip.place, Attempt):
            staying.add(skip.place)  # the next job takes its place in the data from there
        return {item: going[item] + released for item in sorted(going.keys() - staying)}

    def _unwanted(self, good: list[Attempt], lineage: list[Attempt]) -> dict[Attempt, str]:
        """Pick among the `good` checkpoints. `lineage` has those of them that lead to the present, newest first."""
        keep = self._keep
        current = set(lineage)
        safety = {item for item in good if self.manifests[item].origin is Origin.SAFETY}
        ranked = lineage if self._drop_branches else good
        metrics = {item: self.manifests[item].metrics for item in ranked if item not in safety}
        kept = {lineage[0], *self._branch_ends(good, lineage), *self._for_a_rollback(lineage)}
        if keep.keeps_all:
            kept |= metrics.keys()
        else:
            parents = {}
            if keep.every_steps:
                parents = Ancestry(self._run, metrics).parents
            kept |= retained(keep, metrics, [item for item in lineage if item in metrics], parents)
        if keep.keeps_all or keep.last:
            kept.update([item for item in lineage[: keep.last or None] if item in safety][: self._safety_saves])
        kept |= self._marked_best(kept, good)
        reasons = {item: self._reason(item in current) for item in good if item not in kept}
        return reasons | dict.fromkeys(safety - kept, "it was only a safety save, and there are newer checkpoints")

    def _for_a_rollback(self, lineage: list[Attempt]) -> list[Attempt]:
        """Find the last few that no spike can have touched, and the one after those, which will be trusted next."""
        baseline = self.manifests[lineage[0]].baseline
        if baseline is None:
            return []
        trusted = [item for item in lineage if item.step <= baseline.trusted_step]
        count = self._keep.last or 1
        if self._keep.keeps_all:
            count = self._safety_saves
        return trusted[:count] + [item for item in lineage if item.step > baseline.trusted_step][-1:]

    def _marked_best(self, kept: set[Attempt], good: list[Attempt]) -> set[Attempt]:
        """Find the best that leads to each one that stays. A job that goes on from there may end by loading it."""
        marked = {item for item in good if self.manifests[item].metrics.get(BEST_MARK, -1) >= 0}
        if marked <= kept:
            return set()
        parents = Ancestry(self._run, marked | kept).parents
        return {parent for item in kept - marked if (parent := parents[item])}

    def _branch_ends(self, good: list[Attempt], lineage: list[Attempt]) -> list[Attempt]:
        """Find the newest that each rollback has left behind, until the run has passed it. It may be a mistake."""
        ahead = [item for item in set(good) - set(lineage) if item.step >= lineage[0].step]
        if not ahead:
            return []
        parents = set(Ancestry(self._run, good).parents.values())
        return [item for item in ahead if item not in parents]

    def without_bases(self, going: Mapping[Attempt, str]) -> dict[Attempt, str]:
        """Spare the bases of the checkpoints that stay, and of the saves that are being committed.

        A job commits a whole checkpoint only when no save that names an older base is under way, so the base of such a
        save is the latest good checkpoint or its base. That is why a save needs no mark. But a save may have been
        committed since `surplus` looked, and a job that was replaced may yet commit one that has its index.
        """
        if not going:
            return {}
        run = self._run
        known = self.manifests
        needed = {manifest.base.attempt for item, manifest in known.items() if manifest.base and item not in going}
        unknown = [item for item in run.attempts() if item not in known]
        if unknown:
            marked = IntentMarkers(run).on(Purpose.DELETING)
        else:
            marked = set()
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
        if keep.last:
            rules = [f"among the last {keep.last}"]
        else:
            rules = ["the latest"]
        if keep.every_steps:
            rules.append(f"the first after a multiple of {keep.every_steps} steps")
        if keep.best:
            rules.append(f"among the best {keep.best} by {keep.metric}")
        if is_in_lineage:
            return f"it is not {', nor '.join(rules)}"
        return f"{_LEFT_BEHIND}, and it is not {', nor '.join(rules)}"
