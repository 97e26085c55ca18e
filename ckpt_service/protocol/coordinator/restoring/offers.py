"""The candidates of one restore, in the order in which the ranks try them. Deletions are kept away from each."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from ckpt_service.errors import (
    CheckpointError,
    DamageError,
    DivergedError,
    RemovedError,
    ServiceError,
    abbreviate,
    divergence,
    name_ranks,
)
from ckpt_service.options import Best
from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.restoring.retreat import Retreat
from ckpt_service.protocol.coordinator.saving.saves import Saves
from ckpt_service.protocol.messages.restoring import RestoreRequest
from ckpt_service.storage.run import (
    LAPSE_S,
    Attempt,
    Candidate,
    Purpose,
    Run,
    Snapshot,
    Standings,
    choice,
    holds,
    skips,
)
from ckpt_service.storage.run.averages import with_earlier
from ckpt_service.storage.run.heads import Head, Skip, Target, unsettled_tries
from ckpt_service.storage.run.holds import Hold
from ckpt_service.storage.run.standing import mark_damage
from ckpt_service.storage.stores import Folder, Location


class Offers:
    """`saves` is None for a job that only reads. A method that is no coroutine may block on storage."""

    def __init__(self, settings: Settings, run: Run, saves: Saves | None, request: RestoreRequest) -> None:
        self._settings = settings
        self._run = run
        self._saves = saves
        self._request = request
        self._candidates = self._offer()
        self._holds: list[Hold] = []
        self._damaged = 0  # checkpoints in storage
        self._diverged = ""  # how the last that was passed over has
        self.current: Candidate | None = None
        self.needs_head = True  # whether the run must record that it goes on from there
        self.parent: str | None = None  # that the last one from storage names
        self.notes: list[str] = []
        self.retreat: Retreat | None = None
        if request.trouble:
            self.retreat = Retreat(settings, run, request.trouble)

    @property
    def attempt(self) -> Attempt | None:
        """The current candidate, if it is of this run."""
        if self.current is None:
            return None
        return self._run.attempt_at(self.current.location.url)

    async def next(self) -> Candidate | None:
        """Give the next to try. Returns None if there is none, and so nothing to restore."""
        request = self._request
        found = await anext(self._candidates, None)
        if found:
            only = request.only or found.source.only
            strict = request.strict and found.source.strict
            found = replace(found, source=replace(found.source, only=only, strict=strict))
        elif self._diverged and not self._damaged:
            raise DivergedError(
                f"there is no good checkpoint to restore: {self._diverged}. Give a new run a new URL. If those "
                "values are meant, pass check_finite=False"
            )
        self.current = found
        return found

    def note_damage(self, error: DamageError) -> bool:
        """Note that the current one is not sound. Returns whether that is damage in storage."""
        candidate = self.current
        assert candidate
        if candidate.snapshot:
            self.notes.append(f"fell back past a damaged snapshot: {error}")
            return False
        if not candidate.is_named and holds.is_gone(self._open(candidate.location)):
            return False  # a newer one has replaced it
        skip = candidate.skip
        if skip and isinstance(skip.place, Attempt) and mark_damage(self._run.folder_of(skip.place), error):
            raise self._lost(skip.keys, skip.place)
        for location in candidate.locations:
            mark_damage(self._open(location), error)
        self._damaged += 1
        self.notes.append(f"fell back past a damaged checkpoint: {error}")
        return True

    async def fall_back(self, error: DamageError) -> Candidate:
        if found := await self.next():
            return found
        if not self._damaged:
            raise ServiceError(f"the snapshot was lost during the restore, and there is no checkpoint: {error}")
        if self._damaged == 1:
            raise error
        raise DamageError(f"all {self._damaged} checkpoints are damaged; the oldest: {error}")

    def head(self, target: Target, live_values: tuple[bytes, ...]) -> Head:
        """Make the head for the current one, with what later rollbacks must know. A person's choice gives new tries."""
        assert self.current
        head = skips.head_with(self._run, target, self.current.skip, live_values)
        attempt = self.attempt
        if attempt and self.retreat:
            return head._replace(tries=self.retreat.tries(attempt.step), is_chosen=True)
        if not self._request.is_for_latest:
            return head._replace(is_chosen=True)
        if not (attempt and self._settings.rollback):
            return head
        last = self._run.heads.last()
        is_chosen = last.is_chosen and last.target == target
        return head._replace(tries=unsettled_tries(last.tries, attempt.step), is_chosen=is_chosen)

    async def release(self) -> None:
        while self._holds:
            await asyncio.to_thread(self._holds.pop().release)

    def let_lapse(self) -> None:
        while self._holds:
            self._holds.pop().let_lapse()

    async def _offer(self) -> AsyncIterator[Candidate]:
        request = self._request
        saves = self._saves
        location = self._settings.location
        snapshots: list[Snapshot] = []
        if saves and self._settings.has_memory_tier and request.from_memory and request.source is None:
            await saves.snapshots.is_free(patient=not request.recovering)
            snapshots = await saves.snapshots.survey()
        if saves and request.recovering:
            self.needs_head = False
            for snapshot in [item for item in snapshots if saves.is_current(item)]:
                if snapshot.lost:
                    loss = f"step {snapshot.manifest.step} has lost the shard of {name_ranks(snapshot.lost)}"
                    self.notes.append(f"fell back, since the snapshot of {loss}")
                else:
                    snapshots.remove(snapshot)
                    in_memory = choice.in_run(location, self._run, snapshot.attempt, snapshot)
                    yield replace(in_memory, skip=saves.skip_for(snapshot))
            self.needs_head = True
        if saves:
            await saves.commits.await_commits_and_deletions()
        found = self._find({snapshot.attempt: snapshot for snapshot in snapshots})
        while candidate := await asyncio.to_thread(next, found, None):
            yield await asyncio.to_thread(self._with_skip, candidate)

    def _find(self, snapshots: dict[Attempt, Snapshot]) -> Iterator[Candidate]:
        request = self._request
        settings = self._settings
        if self.retreat:
            yield from self._usable(self.retreat.candidates(snapshots))
        elif request.source is not None:
            yield from self._usable(choice.from_source(*request.source, request.step))
        elif request.step is not None:
            keep = settings.keep
            step = request.step
            if step == Best() and keep.metric:
                step = Best(keep.metric, keep.mode)
            yield from self._usable(
                choice.at_step(settings.location, self._run, step, snapshots, settings.check_finite)
            )
        else:
            yield from self._usable(choice.latest(settings.location, self._run, snapshots))
            # A run whose checkpoints are all bad must not start again from the beginning.
            if request.init_from is not None and not (self._damaged or self._diverged):
                self.needs_head = False
                yield from self._usable(choice.from_source(*request.init_from, None))

    def _usable(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Hold each in turn. One that has diverged is taken only if it was asked for by name."""
        for candidate in candidates:
            if not self._hold(candidate.location, candidate.is_named):
                continue
            info = candidate.standing(self._settings.check_finite)
            if info and info.diverged:
                how = divergence(info.step, info.diverged)
                if not candidate.is_named:
                    self._diverged = how
                    self.notes.append(f"fell back past a checkpoint that is not good: {how}")
                    continue
                self.notes.append(how)
            self.parent = None
            if info:
                self.parent = info.parent
            with suppress(RemovedError):  # the next candidate is then the one that has replaced it
                yield from self._averages(candidate)

    def _averages(self, candidate: Candidate) -> Iterator[Candidate]:
        """Give it with those that it is averaged with. For the latest, another replaces one that is damaged."""
        tried = None
        while (averaged := with_earlier(candidate, self._settings.check_finite)) != tried:
            for location in averaged.earlier:
                self._hold(location, is_named=True)
            yield averaged
            if candidate.is_named:
                return
            tried = averaged

    def _with_skip(self, candidate: Candidate) -> Candidate:
        """Say which keys do not go back with it: those that were asked for, or else those of a rollback since."""
        request = self._request
        skip = None
        if request.skip_data and request.has_trained:
            skip = Skip(request.skip_data)
        elif request.skip_data:
            skip = skips.furthest(self._run, request.skip_data)
        elif request.is_for_latest:
            skip = skips.since(self._run, self._run.attempt_at(candidate.location.url))
        if skip and isinstance(skip.place, Attempt) and not self._can_read(skip.keys, skip.place):
            skip = None
        return replace(candidate, skip=skip)

    def _can_read(self, keys: tuple[str, ...], attempt: Attempt) -> bool:
        """Check the checkpoint that has the skipped keys. It is kept only until a good one has followed."""
        if not self._run.is_committed(attempt):
            self.notes.append(f"taken back after all, since step {attempt.step} is no longer kept: {abbreviate(keys)}")
            return False
        info = Standings(self._run).find(attempt)
        if info is None or info.damaged:
            raise self._lost(keys, attempt)
        return True

    def _lost(self, keys: tuple[str, ...], attempt: Attempt) -> CheckpointError:
        return CheckpointError(
            f"the run takes {abbreviate(keys)} from {self._run.folder_of(attempt).url}, which is damaged. Choose "
            "again where it goes on, with `ckpt-service restore`"
        )

    def _hold(self, location: Location, is_named: bool) -> bool:
        """Keep deletions away from it. Returns False if a live job has just replaced it with a newer one.

        Even the run's own latest needs that, since a replaced writer may yet commit another.
        """
        if self._saves and (attempt := self._run.attempt_at(location.url)):
            self._holds.append(Hold(self._saves.writer.markers, Purpose.RESTORING, attempt))
            if holds.is_being_deleted(self._run, attempt):
                raise CheckpointError(
                    f"{location.url} is being removed. If that was cut short, it can be restored again "
                    f"{LAPSE_S / 60:.0f} minutes after, or from a copy of its folder"
                )
            return True
        folder = self._open(location)
        if hold := holds.hold_for_reading(folder):
            self._holds.append(hold)
        return is_named or not holds.is_too_late(folder)

    def _open(self, location: Location) -> Folder:
        return location.open(self._settings.timeout_s, is_known=True)
