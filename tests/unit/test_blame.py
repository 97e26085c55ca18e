"""The record names a failure's first cause, in whatever order the news comes."""

import asyncio
import itertools
import signal

import pytest
import torch.distributed as dist

from ckpt_service.errors import CheckpointError, DivergedError, ServiceError
from ckpt_service.protocol.messages.faults import Cause, FaultKind
from ckpt_service.rank.connections.faults import fault_of
from ckpt_service.report.causes import SuspectHost, failures_of, suspect_hosts
from ckpt_service.storage.run.record import Culprit, Ending, Fate, JobRecord, Sample, Stretch
from tests.support.clock import on_a_virtual_clock
from tests.support.played_job import PlayedJob
from tests.unit.test_hang_watch import IDLE, WAITS, stalled

GLOO = RuntimeError("[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer")
MISSING = CheckpointError("the save of step 3 failed: rank 1 failed without joining it")
EFFECTS = {0: GLOO, 2: -signal.SIGTERM, 3: MISSING, 4: -signal.SIGABRT}


def tell(job, rank, news):
    if isinstance(news, BaseException):
        job.blame.on_fault(job.generation, rank, fault_of(news))
    else:
        job.blame.on_exit(job.generation, rank, news)
    job.blame.on_abandoned(job.generation, rank)


def failure_of(job):
    (failure,) = failures_of([JobRecord.decode(job.record.encode(), "a record")])
    return failure.cause, failure.fate, failure.rank, failure.host, failure.signal


@pytest.mark.parametrize(
    ("news", "cause", "fate", "signal_name"),
    [
        (-signal.SIGKILL, "died: killed by SIGKILL", "died", "SIGKILL"),
        (3, "died: exit status 3", "died", None),
        (None, "died: its signal or exit status is not known", "died", None),
        (ValueError("a bad batch"), "raised ValueError: a bad batch", "raised", None),
    ],
    ids=["killed", "exited", "unknown", "raised"],
)
@on_a_virtual_clock
async def test_ranks_that_have_only_lost_a_peer_are_never_the_cause(news, cause, fate, signal_name):
    for order in itertools.permutations((EFFECTS | {1: news}).items()):
        job = PlayedJob(5)
        for rank, one in order:
            tell(job, rank, one)
        assert failure_of(job) == (f"rank 1 on host-1 {cause}", fate, 1, "host-1", signal_name)


@pytest.mark.parametrize(
    ("news", "cause"),
    [
        (ValueError("a bug"), "all 3 ranks raised ValueError: a bug"),
        (DivergedError("step 3 has diverged"), "step 3 has diverged"),
        (-signal.SIGKILL, "all 3 ranks died at once: killed by SIGKILL"),
    ],
    ids=["bug", "ours", "killed"],
)
@on_a_virtual_clock
async def test_what_befalls_all_ranks_alike_blames_no_host(news, cause):
    job = PlayedJob(3)
    for rank in range(3):
        tell(job, rank, news)
    assert failure_of(job) == (cause, None, None, None, None)


@on_a_virtual_clock
async def test_a_host_that_is_lost_with_its_keepers_is_found_by_its_silence_and_a_late_kill_is_no_cause():
    job = PlayedJob(3)
    tell(job, 0, GLOO)
    assert failure_of(job)[1:3] == (None, None)
    job.report([2])
    await job.wait(30)
    tell(job, 2, -signal.SIGKILL)
    assert failure_of(job) == (
        "rank 1 on host-1 went silent, and the other ranks then failed",
        "lost",
        1,
        "host-1",
        None,
    )


@pytest.mark.parametrize(
    ("rank", "news", "blamed"),
    [(0, GLOO, ("hung", 1)), (0, -signal.SIGABRT, ("hung", 1)), (1, -9, ("hung", 1)), (2, -9, ("died", 2))],
    ids=["timeout", "watchdog", "operator", "another"],
)
@on_a_virtual_clock
async def test_a_hang_that_was_only_told_of_is_the_cause_of_what_it_leads_to(rank, news, blamed):
    job = await stalled(WAITS, IDLE, WAITS, on_hang="warn")
    await job.wait(100)
    tell(job, rank, news)
    assert failure_of(job)[1:3] == blamed and job.record.stretches[0].hung_at


@pytest.mark.parametrize(
    ("first", "later", "blamed"),
    [
        (GLOO, -signal.SIGKILL, ("lost", 2)),
        (GLOO, None, ("lost", 2)),
        (-signal.SIGABRT, -signal.SIGABRT, ("lost", 2)),
        (GLOO, SystemExit(143), ("lost", 2)),
    ],
    ids=["killed", "unknown", "watchdog", "handler"],
)
@on_a_virtual_clock
async def test_how_the_survivors_of_a_lost_host_are_ended_blames_none_of_them(first, later, blamed):
    job = PlayedJob(3)
    tell(job, 0, first)
    await job.wait(1)
    tell(job, 1, later)
    await job.wait(5)
    assert failure_of(job)[1:3] == blamed


@pytest.mark.parametrize(("first", "after_s", "blamed"), [(-signal.SIGABRT, 1, 0), (GLOO, 1, 1), (GLOO, 5, 1)])
@on_a_virtual_clock
async def test_a_later_kill_counts_only_if_nothing_else_explains_the_failure(first, after_s, blamed):
    job = PlayedJob(2)
    tell(job, 0, first)
    await job.wait(after_s)
    tell(job, 1, -signal.SIGKILL)
    assert failure_of(job)[1:3] == ("died", blamed)


@pytest.mark.parametrize("is_keeper_first", [False, True])
@on_a_virtual_clock
async def test_a_driver_says_which_worker_and_its_keeper_which_signal(is_keeper_first):
    job = PlayedJob(2, is_supervised=True)
    cause = Cause("the worker of rank 1 died: it ended abruptly", Culprit(Fate.DIED, 1, "10.0.0.1"))
    calls = [lambda: job.blame.on_driver(job.generation, cause, False), lambda: tell(job, 1, -signal.SIGSEGV)]
    for call in reversed(calls) if is_keeper_first else calls:
        call()
    tell(job, 0, -signal.SIGKILL)  # by the driver
    await asyncio.sleep(1)
    job.form(2)
    assert failure_of(job) == ("rank 1 on host-1 died: killed by SIGSEGV", "died", 1, "host-1", "SIGSEGV")
    assert job.record.ending is None


def chained(first, second):
    second.__context__ = first
    return second


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (dist.DistBackendError("NCCL error"), FaultKind.EFFECT, "DistBackendError: NCCL error"),
        (ServiceError("rank 1 died"), FaultKind.EFFECT, "rank 1 died"),
        (chained(GLOO, SystemExit(1)), FaultKind.EFFECT, "SystemExit: 1"),
        (chained(KeyError("x"), RuntimeError("gloo timed out")), FaultKind.OWN, "KeyError: 'x'"),
        (RuntimeError("CUDA error: ECC"), FaultKind.OWN, "RuntimeError: CUDA error: ECC"),
    ],
)
def test_an_error_is_judged_by_the_first_of_its_chain(error, kind, text):
    assert fault_of(error) == (kind, text)


@pytest.mark.parametrize(
    ("causes", "hosts", "found"),
    [
        ("aba", 8, [SuspectHost("a", 2)]),
        ("aa", 2, [SuspectHost("a", 2)]),
        ("abacadaefghij", 64, [SuspectHost("a", 4)]),
        ("aaa", 1, []),
        ("aba", 2, []),
        ("abc", 8, []),
        ("abcadefghij", 64, []),
    ],
)
def test_a_host_that_fails_more_than_its_share_is_pointed_out(causes, hosts, found):
    stretches = [
        Stretch(8, [Sample(0, 0, 0)], ending=Ending.FAILED, culprit=Culprit(Fate.DIED, 0, host), hosts=hosts)
        for host in causes
    ]
    assert suspect_hosts([JobRecord(1, 0, 0, stretches=[one]) for one in stretches]) == found
