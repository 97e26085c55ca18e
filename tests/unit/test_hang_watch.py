"""When a job is looked at, which ranks are named, and when it is ended, on a virtual clock."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from ckpt_service.protocol.coordinator.hangs.stall import suspects_among
from ckpt_service.protocol.messages.hangs import Collectives, Condition, Look, Place, Usage
from ckpt_service.storage.run.record import Culprit, Ending, Fate, SaveEvent
from tests.support.clock import on_a_virtual_clock
from tests.support.played_job import PlayedJob

HOUR_S = 3600
IDLE = Look(Condition.ANSWERS, Place.PROGRAM, ("train.py:7 in load",), "train.py:7 in load", digest=1)
WAITS = Look(Condition.ANSWERS, Place.COLLECTIVE, ("c10d.py:1 in barrier",), "train.py:9 in main", digest=2)
FETCHES = IDLE._replace(place=Place.DATASET, digest=4)
GIL = IDLE._replace(condition=Condition.HOLDS_GIL)
STOPPED = Look(Condition.STOPPED)
ENTERED = Collectives("nccl group 0", entered=8, serial=8, awaited="all_reduce", awaited_number=8)
BEHIND = Collectives("nccl group 0", entered=7, serial=7)
# Under NCCL a rank waits wherever it next needs a value from the GPU.
SYNCS = IDLE._replace(digest=3, collectives=(ENTERED,))


def clock_s():
    return asyncio.get_running_loop().time()


def busy(look):
    return lambda: look._replace(usage=Usage(cpu_s=clock_s()))


def moving():
    return IDLE._replace(digest=int(clock_s()) + 10)


def reading():
    return IDLE._replace(usage=Usage(io_bytes=int(clock_s()) << 20))


def evaluating_together():
    return WAITS._replace(collectives=(ENTERED._replace(serial=int(clock_s())),))


async def stalled(*looks, steps=5, **options):
    job = PlayedJob(len(looks), **{"on_hang": "exit"} | options)
    job.look = lambda rank: looks[rank]() if callable(looks[rank]) else looks[rank]
    await job.train(steps)
    return job


@pytest.mark.parametrize(
    ("looks", "named", "after_s"),
    [
        ((WAITS, IDLE), [1], 40),
        ((WAITS, busy(GIL), WAITS), [1], 40),
        ((GIL, WAITS), [0], 40),
        ((STOPPED, WAITS), [0], 40),
        ((busy(SYNCS), IDLE._replace(collectives=(BEHIND,))), [1], 40),
        ((IDLE, WAITS), [0], 330),
        ((WAITS, busy(IDLE)), [1], 330),
        ((WAITS, None), [1], 335),
        ((WAITS, WAITS), [], 630),
        ((IDLE,), [0], 630),
    ],
    ids=["idle", "gil", "gil-0", "stopped", "nccl", "idle-0", "spins", "silent", "deadlock", "alone"],
)
@on_a_virtual_clock
async def test_the_surer_a_hang_is_the_sooner_it_is_ended_and_the_record_has_its_cause(looks, named, after_s):
    job = await stalled(*looks)
    assert await job.wait(HOUR_S) == pytest.approx(after_s, abs=3)
    assert job.killed.keys() == {rank for rank, look in enumerate(looks) if look}
    (hang,), (stretch,) = job.record.hangs, job.record.stretches
    assert (hang.ranks, hang.step, hang.has_passed) == (named, 5, False)
    assert (stretch.ending, stretch.cause, stretch.hung_at) == (Ending.FAILED, hang.cause, hang.at)
    assert stretch.culprit == (Culprit(Fate.HUNG, named[0], f"host-{named[0]}") if named else None)


@pytest.mark.parametrize(
    ("looks", "is_told"),
    [
        ((moving, WAITS), False),
        ((WAITS, moving), False),
        ((WAITS, reading), False),
        ((moving, IDLE, WAITS), False),
        ((evaluating_together, evaluating_together), False),
        ((WAITS, IDLE._replace(place=Place.OUTSIDE)), False),
        ((busy(IDLE), WAITS), True),
        ((busy(IDLE), busy(IDLE)), True),
        ((WAITS, GIL._replace(place=Place.COMPILER)), True),
        ((WAITS, IDLE._replace(place=Place.CHECKPOINTER)), True),
        ((WAITS, Look(Condition.UNSEEN)), True),
        ((STOPPED, STOPPED), True),
    ],
    ids=["0", "1", "reads", "polls", "all", "debugger", "busy-0", "busy", "compile", "save", "unseen", "suspended"],
)
@on_a_virtual_clock
async def test_a_first_evaluation_a_compile_and_a_save_end_no_job_however_long(looks, is_told):
    job = await stalled(*looks)
    await job.wait(HOUR_S)
    assert (job.killed, bool(job.record.hangs)) == ({}, is_told)


@pytest.mark.parametrize("pause", [IDLE, busy(GIL)], ids=["idle", "gil"])
@on_a_virtual_clock
async def test_a_pause_in_an_evaluation_is_no_hang_and_its_stacks_are_logged_once(pause):
    looks = [moving, moving]
    job = await stalled(*looks)
    job.look = lambda rank: looks[rank]() if callable(looks[rank]) else looks[rank]
    await job.wait(900)
    ((_, text),) = job.warnings
    assert "though the ranks are at work" in text and "train.py:7 in load" in text and job.record.hangs == []
    looks[:] = WAITS, pause
    assert await job.wait(HOUR_S) == pytest.approx(305, abs=6)


@on_a_virtual_clock
async def test_a_slow_save_of_one_rank_does_not_get_the_others_killed():
    job = await stalled(IDLE._replace(place=Place.CHECKPOINTER, digest=9), IDLE, IDLE)
    await job.wait(HOUR_S)
    assert job.killed == {}


@pytest.mark.parametrize(
    "looks",
    [(WAITS, FETCHES), (FETCHES,), (FETCHES, FETCHES, WAITS), (IDLE, IDLE, FETCHES)],
    ids=["one", "alone", "most", "unknown-wait"],
)
@on_a_virtual_clock
async def test_a_slow_dataset_is_told_of_and_ends_no_job(looks):
    job = await stalled(*looks)
    await job.wait(HOUR_S)
    assert job.killed == {}
    assert "waiting for its dataset" in job.warnings[0][1]


@on_a_virtual_clock
async def test_a_rank_that_keeps_another_from_beginning_an_epoch_is_ended():
    job = await stalled(FETCHES, IDLE)
    assert await job.wait(HOUR_S) < 45
    assert job.record.hangs[0].ranks == [1]


@on_a_virtual_clock
async def test_a_wait_that_comes_again_at_the_same_step_is_given_ten_minutes():
    job = await stalled(WAITS, IDLE)
    assert await job.wait(HOUR_S) < 45
    job.killed, job.step = {}, 2
    job.form(2)
    await job.train(3)
    assert await job.wait(HOUR_S) == pytest.approx(630, abs=3)


@on_a_virtual_clock
async def test_neither_a_debugger_nor_one_very_long_step_hides_a_later_hang():
    job = await stalled(WAITS, IDLE._replace(place=Place.OUTSIDE))
    await job.train(1, step_s=HOUR_S)
    await job.train(3)
    assert job.record.longest_step_s == 1
    job.look = lambda _: moving()
    await job.train(1, step_s=HOUR_S)
    await job.train(3)
    job.generation.group_timeouts.note(0, 600)
    job.look = [WAITS, IDLE].__getitem__
    assert await job.wait(HOUR_S) < 600


@on_a_virtual_clock
async def test_a_group_that_has_stored_its_step_has_not_finished_while_its_driver_waits():
    job = await stalled(IDLE, WAITS, is_supervised=True)
    job.record.saves.append(SaveEvent(0, job.step, 1, 1))
    for _ in range(340):
        verdict = job.watch.on_training(job.generation.number)
        await job.wait(1)
    assert verdict.ranks == [0]


@on_a_virtual_clock
async def test_the_first_step_of_each_start_ends_no_job():
    job = await stalled(WAITS, GIL, steps=0)
    for _ in range(2):
        await job.wait(HOUR_S)
        assert (job.killed, job.watch.hang.ranks) == ({}, [1])
        await job.train(3)
        job.form(2)


@pytest.mark.parametrize("looks", [(IDLE, IDLE), (IDLE, WAITS)])
@on_a_virtual_clock
async def test_a_job_that_has_stored_its_step_may_have_finished(looks):
    job = await stalled(*looks)
    job.record.saves.append(SaveEvent(0, job.step, 1, 1))
    await job.wait(HOUR_S)
    assert job.killed == {}


@on_a_virtual_clock
async def test_by_default_it_only_tells_once_and_by_a_rank_that_can_log():
    job = await stalled(GIL, WAITS._replace(collectives=(ENTERED,)), WAITS, on_hang="warn")
    await job.wait(20)
    assert (job.calls, job.watch.hang) == (0, None)
    assert [(lag.rank, lag.host, lag.step, lag.seconds) for lag in job.watch.lags] == [
        (rank, f"host-{rank}", 5, 19) for rank in range(3)
    ]
    await job.wait(HOUR_S)
    ((rank, text),) = job.warnings
    assert (job.killed, rank, job.watch.hang.seconds) == ({}, 1, HOUR_S + 19)
    assert text.split("\n  ") == [
        "no step has ended for 36 s, and the longest so far took 1 s: "
        "rank 0 on host-0 hung after step 5, holding the GIL at train.py:7 in load",
        "all_reduce number 8 of nccl group 0 is awaited by rank 1",
        "rank 0 on host-0: holding the GIL",
        "    train.py:7 in load",
        "ranks 1, 2 on host-1, host-2: waiting in a collective",
        "    c10d.py:1 in barrier",
    ]


@on_a_virtual_clock
async def test_a_false_alarm_is_no_hung_time_and_teaches_the_longest_step_which_outlasts_a_regroup():
    job = await stalled(IDLE, WAITS)
    await job.train(1, step_s=100)
    await job.train(5)
    assert ([hang.has_passed for hang in job.record.hangs], job.record.stretches[0].hung_at) == ([True], None)
    assert (job.watch.hang, job.watch.lags, job.record.longest_step_s) == (None, [], 100)
    assert job.record.usual_step_s < 1.5
    job.form(2)
    await job.train(3)
    calls = job.calls
    await job.wait(199)
    assert job.calls == calls
    await job.wait(10)
    assert job.watch.hang.ranks == [0]


@on_a_virtual_clock
async def test_neither_a_compile_in_the_first_step_nor_a_stopped_rank_teaches_anything():
    job = await stalled(WAITS, STOPPED, steps=0, on_hang="warn")
    job.look = lambda _: moving()
    await job.train(1, step_s=500)
    await job.train(3)
    job.look = [WAITS, STOPPED].__getitem__
    await job.train(1, step_s=500)
    await job.train(3)
    assert job.record.longest_step_s == 1


@on_a_virtual_clock
async def test_a_suspended_coordinator_sees_no_hang():
    job = await stalled(WAITS, IDLE)
    await asyncio.sleep(HOUR_S)
    await job.wait(3)
    assert (job.calls, job.watch.lags) == (0, [])


@on_a_virtual_clock
async def test_a_group_is_watched_only_while_it_trains_and_its_driver_gets_the_verdict():
    job = await stalled(WAITS, IDLE, is_supervised=True)
    await job.wait(HOUR_S)
    assert (job.calls, job.watch.lags) == (0, [])
    for waited_s in itertools.count():
        if verdict := job.watch.on_training(job.generation.number):
            break
        assert waited_s < 45
        await job.wait(1)
    assert (verdict.ranks, job.killed) == ([1], {})
    job.form(2)
    assert job.watch.on_training(job.generation.number) is None


@on_a_virtual_clock
async def test_a_hang_of_thousands_of_ranks_takes_one_call_each_a_look_and_its_account_is_small():
    job = PlayedJob(4096, on_hang="warn")
    job.look = lambda rank: IDLE._replace(digest=rank) if rank % 100 == 7 else WAITS
    await job.train(2)
    await job.wait(75)
    hang = job.watch.hang
    assert (job.calls, len(job.watch.lags), hang.ranks[:2]) == (2 * 4096 + 1, 64, [7, 107])
    assert [stack.count for stack in hang.stacks] == [1, 1, 1, 4096 - 41] and len(repr(hang)) < 2000
    for at in range(100):
        job.recorder.on_hang(replace(hang, at=at))
    assert [bool(one.stacks) for one in job.record.hangs] == [False] * 13 + [True] * 3


@pytest.mark.parametrize(
    ("looks", "named"),
    [
        ([IDLE, IDLE, IDLE._replace(digest=9)], [2]),
        ([IDLE, IDLE._replace(digest=9)], []),
        ([GIL._replace(digest=9), GIL._replace(digest=9), IDLE], [2]),
        ([WAITS, WAITS._replace(digest=9), WAITS], [1]),
        ([SYNCS, WAITS._replace(collectives=(BEHIND,))], [1]),
        ([WAITS, IDLE, IDLE], [1, 2]),
    ],
    ids=["unknown-wait", "no-majority", "wait-with-gil", "other-collective", "absent", "most"],
)
def test_the_ranks_that_differ(looks, named):
    assert suspects_among(looks) == named
