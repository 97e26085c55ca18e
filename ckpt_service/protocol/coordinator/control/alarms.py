"""Having the ranks go back when one of them reports trouble.

The model is shared, so a spike shows on every rank that has the metric, while a run of hard batches shows on one. To
heed all would multiply the false alarms by the size of the job. So only the lowest rank that has the metric counts.
"""

import asyncio
from collections.abc import Mapping

from ckpt_service.protocol import Settings, Tasks
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.protocol.messages.job import RankProgress

# A metric that no rank has given by a job's third checkpoint is more likely misspelt than rare.
_COMMITS_WITHOUT_METRIC = 3


class Alarms:
    """Holds nothing that matters: a rank reports its trouble with all its progress, until it has gone back."""

    def __init__(self, settings: Settings, commands: Commands, journal: Journal) -> None:
        self._commands = commands
        self._journal = journal
        self._tasks = Tasks(journal.warn)
        self._rolling_back: asyncio.Task[None] | None = None
        self._awaited_metric = settings.rollback.metric if settings.rollback else None

    def on_progress(self, rank: int, by_rank: Mapping[int, RankProgress]) -> None:
        progress = by_rank[rank]
        self._await_metric(progress)
        trouble = progress.trouble
        if trouble is None or (self._rolling_back and not self._rolling_back.done()):
            return
        lower = (by_rank.get(other) for other in range(rank))
        if all(other and other.step >= trouble.step and not other.has_metric for other in lower):
            self._rolling_back = self._tasks.start(self._commands.give(Command(Action.RESTORE, trouble=trouble)))

    def _await_metric(self, progress: RankProgress) -> None:
        if progress.has_metric:
            self._awaited_metric = None
        elif self._awaited_metric and self._commands.commits >= _COMMITS_WITHOUT_METRIC:
            self._journal.warn(
                f"no rank has passed the metric {self._awaited_metric!r} to step() so far, so no spike would be noticed"
            )
            self._awaited_metric = None
