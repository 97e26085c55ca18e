"""Finding the first cause of a failure, among all that the ranks and their keepers say of it.

One rank's end soon ends the others: their collectives raise, and their launcher signals them. The news comes in any
order, so each piece is weighed by what it is, and only equals by when they came. The record always has the best so far.
"""

import signal
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum, auto

from ckpt_service.errors import name_ranks, name_ranks_on
from ckpt_service.protocol import Settings, call_spacing_s, now
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.reporting.recorder import Recorder
from ckpt_service.protocol.messages.faults import TERMINATED_STATUS, Cause, Fault, FaultKind
from ckpt_service.results import Hang
from ckpt_service.storage.run.record import Culprit, Ending, Fate

# A death this long after the failure is the launcher's doing. A process with a GPU can take seconds to end.
_LATE_S = 10.0
# Ranks that all die alike within this time were killed together.
_TOGETHER_S = 0.25
_SILENT_S = 3.0
# No launcher is quicker to kill the ranks that are left.
_REACTION_S = 0.5


class _Weight(IntEnum):
    EFFECT = auto()  # of something that we have not heard of
    LATER_KILL = auto()  # which is also how a launcher ends the ranks that are left
    SHARED = auto()
    ABORT = auto()  # which is also how NCCL's watchdog ends a rank that has lost a peer
    SILENCE = auto()
    HANG = auto()
    OWN = auto()
    VERDICT = auto()  # we have ended the job ourselves


@dataclass
class _Clue:
    weight: _Weight
    cause: Cause


class _Case:
    """What is known of one generation's failure."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.hang: Hang | None = None  # that is under way
        self.best: _Clue | None = None
        self.failed_at = 0.0
        self.waited_s = 0.0
        self.serials: dict[int, int] = {}  # of the ranks' reports, when it failed
        self.errors: dict[int, str] = {}
        self.exits: dict[int, int | None] = {}
        self.exits_at_once = Counter[int | None]()


class Blame:
    """Each call but `tick` takes as long for any number of ranks, apart from a failure's first and last."""

    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._is_supervised = settings.is_supervised
        self._recorder = recorder
        self._case: _Case | None = None

    def has_failed(self, generation: Generation) -> bool:
        return self._case_of(generation).best is not None

    def on_hang(self, generation: Generation, hang: Hang | None) -> None:
        """Note the hang that is under way, if any. It is the cause of a failure that has no better one."""
        self._case_of(generation).hang = hang

    def on_verdict(self, generation: Generation, hang: Hang) -> None:
        self._weigh(self._case_of(generation), _Weight.VERDICT, cause_of_hang(hang))

    def on_fault(self, generation: Generation, rank: int, fault: Fault) -> None:
        case = self._case_of(generation)
        case.errors[rank] = fault.text
        host = generation.host_of(rank)
        who = name_ranks_on([rank], [host])
        if fault.kind is FaultKind.EFFECT:
            self._weigh(case, _Weight.EFFECT, Cause(f"no rank is known to be at fault. The first error: {fault.text}"))
        elif fault.kind is FaultKind.SHARED:
            self._weigh(case, _Weight.SHARED, Cause(fault.text))
        else:
            self._weigh(case, _Weight.OWN, Cause(f"{who} raised {fault.text}", Culprit(Fate.RAISED, rank, host)))
        is_last = len(case.errors) == generation.world_size > 1
        if is_last and fault.kind is FaultKind.OWN and len(set(case.errors.values())) == 1:
            self._replace(case, Cause(f"all {generation.world_size} ranks raised {fault.text}"))

    def on_exit(self, generation: Generation, rank: int, exit_code: int | None) -> None:
        """Note that a rank's process has ended without leaving the job. `exit_code` is negative for a signal."""
        case = self._case_of(generation)
        if rank in case.errors or rank in case.exits:
            return
        case.exits[rank] = exit_code
        cause = _cause_of_death(rank, generation.host_of(rank), exit_code)
        if self._is_supervised:  # its driver ends workers too, and says which was a failure
            culprit = case.best and case.best.cause.culprit
            if culprit and (culprit.fate, culprit.rank) == (Fate.DIED, rank) and exit_code is not None:
                self._replace(case, cause)
            return
        weight = _weight_of_exit(case, rank, exit_code)
        if weight is _Weight.EFFECT:
            cause = Cause(cause.text)
        self._weigh(case, weight, cause)
        if now() < case.failed_at + _TOGETHER_S:
            case.exits_at_once[exit_code] += 1
        if case.exits_at_once[exit_code] == generation.world_size > 1:
            together = Cause(f"all {generation.world_size} ranks died at once: {_how(exit_code)}")
            self._replace(case, cause_of_hang(case.hang) if case.hang else together)

    def on_abandoned(self, generation: Generation, rank: int) -> None:
        """Note that a rank's keeper has left in its stead, which says nothing of why."""
        if not self._is_supervised:
            self._weigh(self._case_of(generation), _Weight.EFFECT, Cause(f"rank {rank} ended without closing"))

    def on_driver(self, generation: Generation, cause: Cause, ends_job: bool) -> None:
        """Take a driver's account, and add what the driver cannot know: the host's name, and the signal."""
        case = self._case_of(generation)
        if case.hang and not cause.culprit and cause.text != case.hang.cause:  # a deadline has passed
            cause = Cause(f"{case.hang.cause}, and {cause.text}", cause_of_hang(case.hang).culprit)
        elif culprit := cause.culprit:
            host = generation.host_of(culprit.rank) or culprit.host
            text = cause.text
            if host not in text:
                text = text.replace(name_ranks([culprit.rank]), name_ranks_on([culprit.rank], [host]), 1)
            cause = Cause(text, culprit._replace(host=host))
            if culprit.fate is Fate.DIED and case.exits.get(culprit.rank) is not None:
                cause = _cause_of_death(culprit.rank, host, case.exits[culprit.rank])
        if self._recorder.is_training:
            case.best = _Clue(_Weight.VERDICT, cause)
            self._recorder.on_cause(cause, ends_job)
        elif ends_job:  # the last stretch keeps its own cause
            self._recorder.end_job(Ending.FAILED, cause.text)

    def tick(self, passed_s: float) -> None:
        """Look for ranks that have not been heard of since the failure, as when their host is lost."""
        case = self._case
        if (
            case is None
            or case.best is None
            or case.best.weight > _Weight.SILENCE
            or case.best.weight is _Weight.SHARED
        ):
            return
        generation = case.generation
        case.waited_s += passed_s
        if case.waited_s < _SILENT_S + call_spacing_s(generation.world_size):
            return
        heard = case.errors.keys() | case.exits.keys() | generation.barriers.gone.keys()
        reports = generation.progress.items()
        silent = sorted(rank for rank, one in reports if rank not in heard and one.serial == case.serials.get(rank))
        hosts = set(map(generation.host_of, silent))
        if len(hosts) == 1:
            text = f"{name_ranks_on(silent, hosts)} went silent, and the other ranks then failed"
            case.best = _Clue(_Weight.SILENCE, Cause(text, Culprit(Fate.LOST, silent[0], hosts.pop())))
            self._recorder.on_cause(case.best.cause, ends_job=True)

    def _case_of(self, generation: Generation) -> _Case:
        if self._case is None or self._case.generation is not generation:
            self._case = _Case(generation)
        return self._case

    def _weigh(self, case: _Case, weight: _Weight, cause: Cause) -> None:
        if case.best is None:
            case.failed_at = now()
            case.serials = {rank: progress.serial for rank, progress in case.generation.progress.items()}
            if case.hang and weight < _Weight.HANG:
                weight = _Weight.HANG
                cause = cause_of_hang(case.hang)
        elif weight <= case.best.weight:
            return
        case.best = _Clue(weight, cause)
        self._recorder.on_cause(cause, ends_job=True)

    def _replace(self, case: _Case, cause: Cause) -> None:
        """Word the best clue anew, unless that is our own verdict on a hang."""
        if case.best and (self._is_supervised or case.best.weight is not _Weight.VERDICT):
            case.best.cause = cause
            self._recorder.on_cause(cause, ends_job=not self._is_supervised)


def cause_of_hang(hang: Hang) -> Cause:
    if not hang.ranks:
        return Cause(hang.cause)
    return Cause(hang.cause, Culprit(Fate.HUNG, hang.ranks[0], hang.hosts[0]))


def _weight_of_exit(case: _Case, rank: int, exit_code: int | None) -> _Weight:
    since_s = 0.0
    was_silent = False  # while it was dying
    if case.best:
        since_s = now() - case.failed_at
        culprit = case.best.cause.culprit
        was_silent = culprit is not None and (culprit.fate, culprit.rank) == (Fate.LOST, rank)
    was_hung = case.hang is not None and rank in case.hang.ranks
    if exit_code in (-signal.SIGTERM, TERMINATED_STATUS) or since_s > _LATE_S or was_hung:
        return _Weight.EFFECT
    if exit_code == -signal.SIGABRT:
        return _Weight.ABORT
    if exit_code in (-signal.SIGKILL, None) and since_s > _REACTION_S and not was_silent:
        return _Weight.LATER_KILL
    return _Weight.OWN


def _cause_of_death(rank: int, host: str, exit_code: int | None) -> Cause:
    culprit = Culprit(Fate.DIED, rank, host, _signal_name(exit_code))
    return Cause(f"{name_ranks_on([rank], [host])} died: {_how(exit_code)}", culprit)


def _how(exit_code: int | None) -> str:
    if exit_code is None:
        return "its signal or exit status is not known"
    if exit_code < 0:
        return f"killed by {_signal_name(exit_code)}"
    return f"exit status {exit_code}"


def _signal_name(exit_code: int | None) -> str | None:
    if exit_code is None or exit_code >= 0:
        return None
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"
