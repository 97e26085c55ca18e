"""Which checkpoint a source, a step or "the latest" means."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import MANIFEST, Manifest
from ckpt_service.options import Best, Step
from ckpt_service.results import CheckpointInfo
from ckpt_service.source import Source, step_of
from ckpt_service.storage.run import pointers
from ckpt_service.storage.run.drop_in import STOCK_METADATA, has_newer_stock
from ckpt_service.storage.run.heads import Skip
from ckpt_service.storage.run.run import Attempt, Run, read_manifest
from ckpt_service.storage.run.standing import Standings, standing_of
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")


class Snapshot(NamedTuple):
    """A checkpoint in memory, and the keepers that hold its metadata and each rank's shard."""

    manifest: Manifest
    metadata_holders: list[str]
    holders: list[list[str]]
    nodes: dict[str, str]  # of the holders

    @property
    def attempt(self) -> Attempt:
        return self.manifest.attempt

    @property
    def lost(self) -> list[int]:
        return [rank for rank, names in enumerate(self.holders) if not names]

    @staticmethod
    def path_of(attempt: Attempt) -> str:
        return f"memory:{attempt.name}"


@dataclass(frozen=True)
class Candidate:
    """One checkpoint to try, and the options to restore it with. Storage has what a `snapshot` lacks, if anything."""

    location: Location
    source: Source
    is_ours: bool = True  # False if only its content can tell
    snapshot: Snapshot | None = None
    is_named: bool = True  # False if it stands for "the latest"
    skip: Skip | None = None  # only the run's own job is given one
    earlier: tuple[Location, ...] = ()  # the other checkpoints of an average, in the order saved

    @property
    def locations(self) -> tuple[Location, ...]:
        return *self.earlier, self.location

    def standing(self, check_finite: bool = True) -> CheckpointInfo | None:
        """Describe it, if it is a checkpoint of ours in storage and has a sound manifest."""
        folder = self.location.open(is_known=True)
        if self.snapshot or not (self.is_ours or MANIFEST in folder.names()):
            return None
        return standing_of(folder, check_finite)


def in_run(location: Location, run: Run, attempt: Attempt, snapshot: Snapshot | None = None) -> Candidate:
    url = run.folder_of(attempt).url
    return Candidate(location.beside(url), Source(url), snapshot=snapshot)


def latest(location: Location, run: Run, snapshots: Mapping[Attempt, Snapshot] = {}) -> Iterator[Candidate]:
    """The run's latest checkpoint or snapshot, then those to fall back to."""
    for item in run.committed(snapshots):
        if isinstance(item, Source):
            found = [Candidate(location.beside(item.path), item, is_ours=False)]
        elif item in snapshots:
            found = _tiers(location, run, item, snapshots)
        else:
            found = [in_run(location, run, item)]
        yield from (replace(candidate, is_named=False) for candidate in found)


def best(run: Run, by: Best, check_finite: bool = True) -> Attempt:
    """Find the good checkpoint that ranks first, on any branch. Of equals, it is the newest."""
    standings = Standings(run, check_finite)
    infos = standings.among(run.attempts()[::-1], warns=True)
    if damaged := [info.step for info in infos.values() if info.damaged]:
        log.warning("damaged, and so not ranked: step %s", abbreviate(damaged))
    manifests = [standings.manifests[attempt] for attempt, info in infos.items() if info.is_good]
    rankings = [one.ranking for one in manifests if one.ranking and by.metric in (None, one.ranking[0])]
    known = abbreviate(dict.fromkeys(name for manifest in manifests for name in manifest.metrics)) or "none"
    saved_metric, saved_mode = next(iter(rankings), (None, "min"))
    metric = by.metric or saved_metric
    if metric is None:
        raise CheckpointError(
            f"no good checkpoint of {run.folder.url} was saved with Keep(best=..., metric=...), so name the metric "
            f"that ranks them, with metric= or --metric. They have: {known}"
        )
    scored = [one for one in manifests if not math.isnan(one.metrics.get(metric, math.nan))]
    if not scored:
        raise CheckpointError(f"no good checkpoint of {run.folder.url} has the metric {metric!r}. They have: {known}")
    if (by.mode or saved_mode) == "max":
        return max(scored, key=lambda manifest: manifest.metrics[metric]).attempt
    return min(scored, key=lambda manifest: manifest.metrics[metric]).attempt


def at_step(
    location: Location,
    run: Run,
    step: int | Best,
    snapshots: Mapping[Attempt, Snapshot] = {},
    check_finite: bool = True,
) -> list[Candidate]:
    """The checkpoint of `step` in the run's lineage, or else the last one saved for it; in each tier that has it."""
    if isinstance(step, Best):
        return [in_run(location, run, best(run, step, check_finite))]
    for items, held in ((run.lineage(snapshots), snapshots), (reversed(run.attempts()), {})):
        for item in items:
            if isinstance(item, Attempt) and item.step == step and (found := _tiers(location, run, item, held)):
                return found
    steps = sorted({item.step for item in Standings(run).among(run.attempts(), warns=True)}, reverse=True)
    raise CheckpointError(f"{location.url} has no checkpoint of step {step}; it has {abbreviate(steps) or 'none'}")


def from_source(location: Location, source: Source, step: Step) -> Iterator[Candidate]:
    """What `source`, which is at `location`, offers. Raises if that is nothing."""
    step = step_of(source, step)
    source = replace(source, step=None)
    run = Run(location.open())
    names = run.folder.names()
    if pointers.POINTER in names:
        pointer = location.url
        location = location.beside(pointers.follow(run.folder))
        run = Run(location.open())
        names = run.folder.names()
        if MANIFEST not in names:
            raise CheckpointError(f"{pointer} points to {location.url}, which is no longer a checkpoint")
    if MANIFEST in names:
        if isinstance(step, int) and (found := read_manifest(run.folder).step) != step:
            raise CheckpointError(f"{location.url} is the checkpoint of step {found}, not of step {step}")
        yield Candidate(location, replace(source, path=location.url))
        return
    if any(name.startswith("rank-") and name.endswith((".part", ".data")) for name in names):
        raise CheckpointError(f"{location.url} has no manifest: its save never finished, or it was deleted")
    if ("epochs" not in names and not run.attempts()) or (STOCK_METADATA in names and has_newer_stock(run)):
        if step is not None:
            raise CheckpointError(
                f"{location.url} is not a run, so it has no steps to choose from: give one checkpoint's path"
            )
        yield Candidate(location, replace(source, path=location.url), is_ours=False)
        return
    candidates: Iterable[Candidate]
    if step is None:
        candidates = latest(location, run)
    else:
        candidates = at_step(location, run, step)
    candidate = None
    for candidate in candidates:
        yield replace(candidate, source=candidate.source.overridden_by(source))
    if candidate is None:
        raise CheckpointError(f"there is no checkpoint at {location.url}")


def _tiers(location: Location, run: Run, attempt: Attempt, snapshots: Mapping[Attempt, Snapshot]) -> list[Candidate]:
    found = []
    if run.is_committed(attempt):
        found = [in_run(location, run, attempt)]
    if attempt in snapshots and (found or not snapshots[attempt].lost):
        found.insert(0, in_run(location, run, attempt, snapshots[attempt]))
    return found
