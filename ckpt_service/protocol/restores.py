"""The coordinator's side of restoring: one checkpoint for all, and one outcome.

The ranks meet three times: to hear which checkpoint to try, when each has checked it against its
state, and when each has written it. Damage sends all of them back to the checkpoint before.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from ckpt_service.errors import CheckpointError, DamageError
from ckpt_service.protocol.meetings import Meetings, common_error
from ckpt_service.protocol.messages import Progress, RestoreRequest, Verdict
from ckpt_service.storage import choice
from ckpt_service.storage.choice import Candidate
from ckpt_service.storage.location import Location
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.writer import Writer


class Restores:
    def __init__(
        self,
        location: Location,
        run: Run,
        writer: Writer | None,
        meetings: Meetings,
        settle_saves: Callable[[], Awaitable[None]],
        timeout_s: float,
    ) -> None:
        self._location, self._run, self._writer = location, run, writer
        self._meetings = meetings
        self._settle_saves = settle_saves
        self._timeout_s = timeout_s
        self._candidates: Iterator[Candidate] = iter(())
        self._current: Candidate | None = None
        self._from_init = False
        self._passed_over: list[str] = []

    async def begin(self, rank: int, request: RestoreRequest) -> Candidate | None:
        """Returns None if there is nothing to restore."""
        return await self._meetings.attend(rank, request.label, request, self._begin, self._timeout_s)

    async def checked(self, rank: int, progress: Progress) -> Verdict:
        return await self._meetings.attend(rank, "the check of a restore", progress, self._judge, self._timeout_s)

    async def written(self, rank: int, progress: Progress) -> Verdict:
        return await self._meetings.attend(rank, "the end of a restore", progress, self._end, self._timeout_s)

    async def _begin(self, requests: list[RestoreRequest]) -> Candidate | None:
        await self._settle_saves()
        self._passed_over, self._from_init = [], False
        self._candidates = self._offer(requests[0])
        self._current = await asyncio.to_thread(next, self._candidates, None)
        return self._current

    def _offer(self, request: RestoreRequest) -> Iterator[Candidate]:
        for candidate in self._find(request):
            source = candidate.source
            yield replace(
                candidate,
                source=replace(source, only=request.only or source.only, strict=request.strict and source.strict),
            )

    def _find(self, request: RestoreRequest) -> Iterator[Candidate]:
        if request.source is not None:
            yield from choice.from_source(*request.source, request.step)
        elif request.step is not None:
            yield choice.at_step(self._location, self._run, request.step)
        else:
            yield from choice.latest(self._location, self._run)
            # A run whose checkpoints are all damaged must not start again from the beginning.
            if request.init_from is not None and not self._passed_over:
                self._from_init = True
                yield from choice.from_source(*request.init_from, None)

    async def _judge(self, reports: list[Progress]) -> Verdict:
        errors = {rank: report.error for rank, report in enumerate(reports) if report.error}
        if not errors:
            return Verdict(
                None,
                list(dict.fromkeys(self._passed_over + [note for report in reports for note in report.notes])),
            )
        lasting = {rank: error for rank, error in errors.items() if not isinstance(error, DamageError)}
        error = common_error(lasting or errors, len(reports))
        if lasting:
            raise error
        self._passed_over.append(f"fell back past a damaged checkpoint: {error}")
        self._current = await asyncio.to_thread(next, self._candidates, None)
        if self._current is None:
            count = len(self._passed_over)
            raise (error if count == 1 else DamageError(f"all {count} checkpoints are damaged; the oldest: {error}"))
        return Verdict(self._current, [])

    async def _end(self, reports: list[Progress]) -> Verdict:
        verdict = await self._judge(reports)
        if verdict.fallback is None and self._current is not None:
            await asyncio.to_thread(self._record, self._current)
        return verdict

    def _record(self, restored: Candidate) -> None:
        """Make the restore survive a crash. Even from the latest: a replaced writer may yet commit another."""
        if self._writer is None or self._from_init:
            return
        source, (parent, _, name) = restored.source, restored.location.url.rpartition("/")
        attempt = Attempt.parse(name) if parent == self._run.folder.url_of("checkpoints") else None
        as_saved = source.start_step is None and not (source.keys or source.rename)
        try:
            if attempt and as_saved:
                self._writer.record_head(attempt.position)
            # Part of a source says nothing of the other keys: going on from it alone would reset them.
            elif source.only is None:
                self._writer.record_head(replace(source, path=restored.location.url))
        except CheckpointError as error:
            raise type(error)(f"the state was restored, but the run could not record it: {error}") from None
