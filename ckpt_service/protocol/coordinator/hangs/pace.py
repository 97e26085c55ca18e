"""When each rank last reached a boundary, and how long a job's steps take.

It goes by the coordinator's own clock, since a rank that holds the GIL, or is stopped, reports nothing.
"""

from dataclasses import dataclass

from ckpt_service.protocol import call_spacing_s
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.messages.job import RankProgress
from ckpt_service.results import Lag

MIN_STALL_S = 30.0
MIN_LAG_S = 5.0
_TIMES_USUAL = 10
_TIMES_LONGEST = 2
_LAG_TIMES_USUAL = 3
_WEIGHT_OF_NEWEST = 0.2
_MAX_LAGS = 64
_SHARE_OF_TIMEOUT = 0.8


@dataclass
class Gaps:
    """What is known of the time between two boundaries, whatever the loop does there. It outlasts a generation."""

    usual_s: float = 0.0
    longest_s: float = 0.0
    first_s: float = 0.0  # of a start, which may have held a compile. It counts only until there is another.
    ended_step: int | None = None  # after which the job was last found to hang

    @property
    def stall_s(self) -> float:
        """After so long with no boundary, the ranks are looked at."""
        longest_s = self.longest_s or self.first_s
        return max(MIN_STALL_S, _TIMES_USUAL * self.usual_s, _TIMES_LONGEST * longest_s)

    @property
    def lag_s(self) -> float:
        if not self.usual_s:
            return self.stall_s
        return max(MIN_LAG_S, _LAG_TIMES_USUAL * self.usual_s)

    def learn(self, gap_s: float, boundaries: int) -> None:
        """Note that so many `boundaries` were passed in `gap_s`."""
        each_s = gap_s / boundaries
        self.longest_s = max(self.longest_s, gap_s)
        if not self.usual_s:
            self.usual_s = each_s
        # An evaluation is no usual step.
        self.usual_s += _WEIGHT_OF_NEWEST * (min(each_s, 2 * self.usual_s) - self.usual_s)


@dataclass
class _Seen:
    progress: RankProgress  # the first report from its last boundary
    at_s: float


class Pace:
    """Follows one generation. Times are on a clock that only `tick` moves, so a suspended job does not seem hung."""

    def __init__(self, generation: Generation, gaps: Gaps) -> None:
        self.generation = generation
        self._gaps = gaps
        self.clock_s = 0.0
        self._seen: dict[int, _Seen] = {}
        self._slack_s = call_spacing_s(generation.world_size)  # the ranks of a large job report seldom
        self._is_tainted = False

    @property
    def stalled_s(self) -> float:
        """For how long the slowest rank has reached no boundary."""
        return self.clock_s - min((seen.at_s for seen in self._seen.values()), default=self.clock_s)

    @property
    def limit_s(self) -> float:
        """However long a step has once been, a hang must be named before the collectives time out."""
        latest_s = max(MIN_STALL_S, _SHARE_OF_TIMEOUT * self.generation.group_timeouts.shortest_s())
        return min(self._gaps.stall_s, latest_s) + self._slack_s

    @property
    def step(self) -> int:
        """The last step that any rank has reported."""
        return max((progress.step for progress in self.generation.progress.values()), default=0)

    @property
    def has_hung_here(self) -> bool:
        """Whether the job has hung at this step before. Ranks that stand still may be a step apart."""
        ended_step = self._gaps.ended_step
        return ended_step is not None and abs(self.step - ended_step) <= 1

    @property
    def is_in_first_step(self) -> bool:
        """Whether no rank has finished a step since the job's start or its last restore."""
        return all(map(_is_starting, self.generation.progress.values()))

    def tick(self, passed_s: float) -> None:
        self.clock_s += passed_s
        for rank, progress in self.generation.progress.items():
            seen = self._seen.get(rank)
            if seen and _mark(seen.progress) == _mark(progress):
                continue
            if seen and rank == 0:  # which reports every second, in a job of any size
                self._learn(seen, progress)
            self._seen[rank] = _Seen(progress, self.clock_s)

    def rest(self) -> None:
        """Count nothing up to now, since the ranks are not meant to be training."""
        for seen in self._seen.values():
            seen.at_s = self.clock_s

    def taint(self) -> None:
        """Learn nothing from the present step."""
        self._is_tainted = True

    def lags(self) -> list[Lag]:
        """List those that are furthest behind."""
        lags = []
        limit_s = self._gaps.lag_s + self._slack_s
        for rank, seen in self._seen.items():
            seconds = self.clock_s - seen.at_s
            if seconds > limit_s and _mark(seen.progress) == _mark(self.generation.progress[rank]):
                lags.append(Lag(rank, self.generation.host_of(rank), seen.progress.step, seconds))
        return sorted(lags, key=lambda lag: (lag.step, -round(lag.seconds), lag.rank))[:_MAX_LAGS]

    def _learn(self, seen: _Seen, progress: RankProgress) -> None:
        before = seen.progress
        boundaries = progress.boundaries - before.boundaries
        gap_s = self.clock_s - seen.at_s - (progress.lost_s - before.lost_s)
        is_tainted = self._is_tainted
        self._is_tainted = False
        if is_tainted or progress.since != before.since or boundaries <= 0 or gap_s <= 0:
            return
        if _is_starting(before):
            self._gaps.first_s = gap_s
        else:
            self._gaps.learn(gap_s, boundaries)


def _mark(progress: RankProgress) -> object:
    """Give what changes at a boundary or a restore."""
    return progress.boundaries, progress.since


def _is_starting(progress: RankProgress) -> bool:
    return progress.since is None or progress.step <= progress.since.step
