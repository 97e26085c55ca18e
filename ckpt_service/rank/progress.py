"""How far a rank has got, as it tells the coordinator for `status` and the job's record."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.job import RankProgress, StretchStart
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.control.boundaries import Boundaries
from ckpt_service.rank.rolling_back.watch import TroubleWatch
from ckpt_service.rank.saving.cost import SaveCost
from ckpt_service.rank.saving.scores import Scores
from ckpt_service.rank.stopwatch import Stopwatch


class Progress:
    """The training thread changes it, and any thread may ask for a `report`."""

    def __init__(
        self,
        session: Session,
        boundaries: Boundaries,
        blocked_time: Stopwatch,
        cost: SaveCost | None,
        scores: Scores,
        watch: TroubleWatch,
    ) -> None:
        self._session = session
        self._boundaries = boundaries
        self._blocked_time = blocked_time
        self._cost = cost
        self._scores = scores
        self._watch = watch
        self._serials = itertools.count()
        self._saved_at = 0.0  # for a loop that marks no boundaries
        self._saves = 0
        self.thread = threading.get_ident()  # the training thread
        self.step = 0
        # Steps that are taken before a restore that is owed are not the run's.
        self._stretch: StretchStart | None = None
        if not session.joined.has_checkpoints:
            self._stretch = StretchStart(time.time(), 0, 0.0)
        self._next_stretch = self._stretch  # as it will be once a restore has ended
        self._restore_began_at = 0.0

    def report(self) -> RankProgress:
        stretch = self._stretch
        step = self.step
        boundaries = self._boundaries.count + self._saves
        at = max(self._boundaries.arrived_at, self._saved_at)
        cost_s = self._cost.seconds if self._cost else None
        lost_s = self._blocked_time.total_s
        if stretch is not self._stretch:
            stretch = None  # a restore has begun or ended meanwhile, so the step may belong to another
        return RankProgress(
            next(self._serials),
            step,
            lost_s,
            cost_s,
            at,
            stretch,
            self._scores.unscored,
            has_metric=self._watch.has_metric,
            trouble=self._watch.trouble,
            boundaries=boundaries,
            thread=self.thread,
        )

    def tell(self) -> None:
        """On rank 0, report now, and not at the control thread's next turn."""
        session = self._session
        if session.rank != 0 or session.settings.read_only:
            return
        if not (session.outage or session.stop.done()):
            session.coordinator.tell(Coordinator.on_progress, session.caller, self.report())

    def on_save(self, step: int) -> None:
        self.step = step
        self._saved_at = time.time()
        self._saves += 1

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Report no stretch of training during the block. The old one goes on after it, unless a new one has begun."""
        self.tell()
        self._next_stretch = self._stretch
        self._stretch = None
        self._restore_began_at = time.time()
        try:
            yield
        finally:
            self._stretch = self._next_stretch
        self.tell()

    def on_nothing_to_restore(self) -> None:
        if self._next_stretch is None:
            self._next_stretch = StretchStart(time.time(), self.step, self._blocked_time.total_s)

    def on_restore(self, step: int, tier: str | None, undoes_training: bool) -> None:
        first_step = step if undoes_training else self.step
        self.step = step
        now = time.time()
        restore_s = now - self._restore_began_at
        self._next_stretch = StretchStart(now, first_step, self._blocked_time.total_s, restore_s, tier)
