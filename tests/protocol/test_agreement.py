"""Barriers, ballots and the coordinator's commands, on a virtual clock."""

import asyncio
from types import SimpleNamespace

import pytest

from ckpt_service import CheckpointError, Schedule
from ckpt_service.errors import ServiceError
from ckpt_service.format.manifest import Kind
from ckpt_service.protocol.coordinator.barriers import Barriers
from ckpt_service.protocol.coordinator.control.ballots import Ballots
from ckpt_service.protocol.coordinator.control.commands import Commands
from ckpt_service.protocol.coordinator.generation import Generation
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.messages.commands import Action, Command
from ckpt_service.protocol.messages.job import Departure
from ckpt_service.protocol.messages.saving import SaveRequest, Tier
from ckpt_service.protocol.patience import HeardTimeouts, Patience
from ckpt_service.protocol.settings import Settings
from ckpt_service.protocol.tasks import Tasks, now
from ckpt_service.rank.control.boundaries import Boundaries
from tests.support.clock import on_a_virtual_clock


async def outcomes(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


async def arrive(barriers, rank, label="save(1)", after_s=0):
    await asyncio.sleep(after_s)
    return await barriers.wait(rank, label, 10 * rank, lambda payloads: asyncio.sleep(0, payloads), lambda: 60)


@on_a_virtual_clock
async def test_a_barrier_gives_all_ranks_one_decision_when_the_last_has_come():
    barriers = Barriers(3)
    assert await outcomes(*(arrive(barriers, rank, after_s=59 - 20 * rank) for rank in range(3))) == [[0, 10, 20]] * 3
    assert now() == 59


@on_a_virtual_clock
async def test_a_barrier_names_the_missing_rank_at_its_deadline_and_to_that_rank_later():
    barriers = Barriers(3)
    errors = await outcomes(arrive(barriers, 0), arrive(barriers, 2, after_s=30))
    assert now() == 60
    errors += await outcomes(arrive(barriers, 1))
    assert {str(error).partition(".")[0] for error in errors} == {"rank 1 did not join save(1) within 60 s"}
    assert await outcomes(*(arrive(barriers, rank, "save(2)") for rank in range(3))) == [[0, 10, 20]] * 3


@on_a_virtual_clock
async def test_a_new_coordinator_waits_once_for_a_rank_that_was_lost_with_the_old_one():
    generation = Generation(0, 2, Patience(Settings.of("run")))
    await asyncio.sleep(100)
    for _ in range(3):
        with pytest.raises(ServiceError, match="not every rank has reached the new one within 60 s"):
            await generation.wait_until_entered()
        assert now() == 160
    generation.joined = object()
    generation.entered.set()
    await generation.wait_until_entered()


@pytest.mark.parametrize(("before_s", "after_s", "waited_s"), [(1800, 20, 16.2), (20, 1800, 60)])
@pytest.mark.parametrize("wait", ["barrier", "ballot", "entry"])
@on_a_virtual_clock
async def test_a_wait_that_is_under_way_follows_the_timeout_of_the_group(wait, before_s, after_s, waited_s):
    patience = Patience(Settings.of("run"), lambda: before_s if now() < 5 else after_s)
    generation = Generation(0, 2, patience)
    waits = {
        "barrier": lambda: generation.barriers.wait(0, "save(1)", None, None, patience.join_s),
        "ballot": lambda: generation.ballots.carry_out(Command(Action.SAVE)),
        "entry": generation.wait_until_entered,
    }
    with pytest.raises(CheckpointError, match=f"within {waited_s} s"):
        await waits[wait]()
    assert now() == pytest.approx(waited_s)


def test_the_shortest_of_the_timeouts_that_the_ranks_last_gave_counts():
    heard, found = HeardTimeouts(), []
    for rank, timeout_s in [(0, 300), (1, 300), (0, 100), (1, 300), (1, 100), (0, 600), (1, None), (1, 600)]:
        heard.note(rank, timeout_s)
        found.append(heard.shortest_s())
    assert found == [300, 300, 100, 100, 100, 100, 100, 600]


@on_a_virtual_clock
async def test_ranks_at_different_barriers_fail_at_once_and_are_then_in_step():
    barriers = Barriers(2)
    errors = await outcomes(arrive(barriers, 0, "save(1)"), arrive(barriers, 1, "save(2)"))
    assert now() == 0 and all("rank 0 called save(1), but rank 1 called save(2)" in str(error) for error in errors)
    assert await outcomes(arrive(barriers, 0, "save(3)"), arrive(barriers, 1, "save(3)")) == [[0, 10]] * 2


@pytest.mark.parametrize(("why", "kind"), [(Departure.DIED, ServiceError), (Departure.CLOSED, CheckpointError)])
@on_a_virtual_clock
async def test_a_rank_that_leaves_fails_a_barrier_at_once(why, kind):
    barriers = Barriers(2)
    asyncio.get_running_loop().call_later(5, barriers.leave, 1, why)
    (error,) = await outcomes(arrive(barriers, 0))
    assert (now(), type(error), str(error)) == (5, kind, f"save(1) failed: rank 1 {why} without joining it")


async def take_part(ballots, rank, boundary, result=None):
    """Play a rank's control thread and its loop, for one ballot."""
    name = await ballots.poll(rank, 1e6)
    command = await ballots.vote(rank, name, boundary)
    assert await ballots.vote(rank, name, boundary + 5) == command
    ballots.acted(rank, name, result)
    return command


@on_a_virtual_clock
async def test_all_ranks_act_at_the_highest_vote_and_rank_0_gives_the_result():
    ballots = Ballots(3, lambda: 60)
    ranks = [take_part(ballots, rank, boundary, f"from {rank}") for rank, boundary in enumerate((4, 9, 6))]
    *commands, result = await outcomes(*ranks, ballots.carry_out(Command(Action.SAVE)))
    assert ([command.boundary for command in commands], result) == ([9] * 3, "from 0")


@on_a_virtual_clock
async def test_a_silent_rank_cancels_a_ballot_and_the_next_one_works():
    ballots = Ballots(2, lambda: 60)
    command, error = await outcomes(take_part(ballots, 0, 4), ballots.carry_out(Command(Action.SAVE)))
    assert (now(), command, str(error)) == (60, None, "rank 1 did not answer within 60 s")
    failure = CheckpointError("no room")
    found = await outcomes(
        take_part(ballots, 0, 5), take_part(ballots, 1, 2, failure), ballots.carry_out(Command(Action.SAVE))
    )
    assert (found[0].boundary, str(found[2])) == (5, "no room")


def test_a_loop_does_not_pass_its_vote_before_the_decision_and_acts_just_there():
    boundaries = Boundaries()
    assert not boundaries.arrive()
    boundaries.cast("ballot")
    assert boundaries.vote == ("ballot", 2) and boundaries.arrive()
    with pytest.raises(ServiceError, match="did not agree"):
        boundaries.command(0)
    boundaries.decide(command := Command(Action.SAVE, boundary=4))
    assert [boundaries.arrive() and boundaries.command(0) for _ in range(3)] == [False, command, False]


def commands_for_one_rank(busy_until=0, **options):
    """Storage is busy with a save until that time."""
    settings, journal = Settings.of("run", **options), Journal()
    generation = Generation(0, 1, Patience(settings))
    commands = Commands(settings, lambda: asyncio.sleep(0, generation), journal)
    settle = lambda: asyncio.sleep(max(0, busy_until - now()))  # noqa: E731
    commands.start(SimpleNamespace(last_began=0, commits=SimpleNamespace(settle=settle)))
    return commands, generation.ballots, journal


@pytest.mark.parametrize(("busy_until", "times"), [(0, [300, 600]), (450, [450, 750])])
@on_a_virtual_clock
async def test_timed_saves_count_from_the_last_save_and_wait_for_storage(busy_until, times):
    _, ballots, _ = commands_for_one_rank(busy_until, schedule=Schedule(every_s=300))
    assert [((await take_part(ballots, 0, 1)).action, now()) for _ in times] == [(Action.TIMED, at) for at in times]


@on_a_virtual_clock
async def test_deferred_saves_are_made_up_once_when_storage_is_free():
    commands, ballots, journal = commands_for_one_rank(busy_until=40)
    for step in (1, 2):
        commands.on_outcome(SaveRequest(step, Kind.SHARDED, True), Tier.STORAGE, None)
    assert ((await take_part(ballots, 0, 1)).action, now()) == (Action.CATCH_UP, 40)
    assert (await ballots.poll(0, 1000), commands.deferred_saves, len(journal.take())) == (None, 2, 1)


@on_a_virtual_clock
async def test_a_ballot_that_fails_is_reported_and_given_again():
    commands, ballots, journal = commands_for_one_rank()
    commands.raise_on_all_ranks(CheckpointError("too many"))
    await asyncio.sleep(90)
    assert (await take_part(ballots, 0, 7)).action is Action.RAISE
    assert "rank 0 did not answer within 60 s" in journal.take()[0][1]


@on_a_virtual_clock
async def test_a_background_loop_reports_each_new_error_and_goes_on():
    warnings, script = [], [ValueError("a"), ValueError("a"), CheckpointError("b"), None]

    async def turn():
        if error := script.pop(0):
            raise error
        await asyncio.sleep(1000)

    Tasks(warnings.append).repeat("the watch", turn)
    await asyncio.sleep(10)
    assert (script, [line.splitlines()[-1][-13:] for line in warnings]) == ([], ["ValueError: a", "ried again: b"])
