"""On a job of several nodes, one keeper of each speaks for its ranks. Here the ranks and the services are threads."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from ckpt_service import CheckpointError, Keep, PendingSave, Schedule, Staging, list_checkpoints, load
from ckpt_service.errors import SilenceError
from ckpt_service.protocol import Settings, in_process
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper import gathering
from ckpt_service.protocol.messages.commands import Action
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.rank.connections import together
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.rank import Rank
from tests.support import logs
from tests.support.waiting import until

HANG_S = 100
TOGETHER = {"join_save", "outcome", "check_save", "offer", "vote", "confirm"}


class Wire(in_process.InProcessTransport):
    """Notes every call. Those for which `holds_back` is true wait in `held`."""

    def __init__(self, nodes, monkeypatch):
        super().__init__()
        self._nodes = set(nodes)
        self.calls = []
        self.held = []
        self.holds_back = lambda method: False
        send = in_process._Thread.send

        def watched(thread, method, args):
            self.calls.append((method, args))
            if not self.holds_back(method):
                return send(thread, method, args)
            self.held.append((method, functools.partial(send, thread, method, args)))
            return Future()

        monkeypatch.setattr(in_process._Thread, "send", watched)

    def pass_on_late(self):
        """Let the speakers have the calls that were held back. Returns how each has ended."""
        answers = [send() for method, send in self.held if method == "speak"]
        return [answer.exception(HANG_S) or answer.result() for answer in answers]

    def live_nodes(self):
        return self._nodes

    @property
    def direct(self):
        return [method for method, _ in self.calls if method in TOGETHER]

    @property
    def gathered(self):
        return [[call.method for call in args[1]] for method, args in self.calls if method == "hear"]


class Job:
    """Has a rank for each letter of `nodes`."""

    def __init__(self, url, nodes, monkeypatch, **options):
        self.wire = wire = Wire(nodes, monkeypatch)
        settings = Settings.of(url, staging=Staging(host_bytes=256 << 10), **options)
        self.states = [{"weights": torch.zeros(4)} for _ in nodes]
        self.sessions = []
        for rank, node in enumerate(nodes):
            session = Session(wire, settings, Caller(0, rank, len(nodes)), "job", KeeperLink(wire, settings, "job"))
            session.node = node
            self.sessions.append(session)
        self.threads = ThreadPoolExecutor(len(nodes))
        self.on_all(lambda rank: self.sessions[rank].open())
        self.ranks = [Rank(session, state) for session, state in zip(self.sessions, self.states, strict=True)]

    def start(self, work, ranks=None):
        return [self.threads.submit(work, rank) for rank in ranks or range(len(self.sessions))]

    def on_all(self, work):
        return [call.result(HANG_S) for call in self.start(work)]

    def save(self, step, rank):
        self.states[rank]["weights"].fill_(step)
        return PendingSave(self.ranks[rank].save(step, "sharded", None), self.ranks[rank].saver).wait()

    def save_on_all(self, step):
        (path,) = {info.path for info in self.on_all(functools.partial(self.save, step))}
        assert load(path)["weights"].tolist() == [step] * 4

    def errors(self, work, ranks=None):
        return [str(call.exception(HANG_S)) for call in self.start(work, ranks)]


@pytest.fixture
def open_job(tmp_path, monkeypatch):
    jobs = []

    def open_job(nodes="aabb", **options):
        jobs.append(Job(tmp_path, nodes, monkeypatch, **options))
        return jobs[-1]

    yield open_job
    for job in jobs:
        with job.threads:
            job.on_all(lambda rank, job=job: job.ranks[rank].close(True))


@pytest.fixture
def trusting(monkeypatch):
    """No speaker is taken for silent because the machine is busy."""
    monkeypatch.setattr(together, "_SILENCE_S", HANG_S)


@pytest.fixture
def patient(monkeypatch, trusting):
    """A speaker sends only when all its ranks have come."""
    monkeypatch.setattr(gathering, "GATHER_S", 10 * HANG_S)


def test_a_node_makes_one_call_for_all_its_ranks_at_each_stage_of_a_save(open_job, patient, no_save_is_deferred):
    job = open_job("abab", schedule=Schedule(every_steps=1), keep=Keep(best=1, metric="loss"))

    def step(rank):
        job.ranks[rank].step(1, {"loss": 1.0})
        job.ranks[rank].saver.settle()
        return job.ranks[rank].saver.last.info.step

    assert job.on_all(step) == [1] * 4
    assert job.wire.direct == []
    for method in ("offer", "join_save", "outcome", "check_save"):
        assert job.wire.gathered.count([method] * 2) >= 2


def test_the_ranks_vote_through_their_speakers(open_job, patient):
    job = open_job()
    saved = job.sessions[0].coordinator.send(Coordinator.request_save, Action.SAVE, None, HANG_S)
    until(lambda: all(rank._boundaries.last_command for rank in job.ranks))
    job.on_all(lambda rank: job.ranks[rank].step(1, None))
    assert saved.result(HANG_S).step == 1
    assert job.wire.direct == []
    assert ["vote"] * 2 in job.wire.gathered and ["confirm"] * 2 in job.wire.gathered


@pytest.mark.parametrize("nodes", ["aaa", "abc"])
def test_there_is_no_speaker_where_it_would_only_add_a_hop(open_job, nodes):
    job = open_job(nodes)
    job.save_on_all(1)
    assert "speak" not in [method for method, _ in job.wire.calls]


@pytest.mark.parametrize("absent", [2, 3], ids=["the speaker's rank", "another"])
def test_a_rank_that_stays_away_is_the_only_one_named(open_job, absent):
    job = open_job(join_timeout_s=3)
    errors = job.errors(functools.partial(job.save, 1), [rank for rank in range(4) if rank != absent])
    assert all(error.startswith(f"rank {absent} did not join save(1") for error in errors), errors


def test_the_last_rank_of_a_node_does_not_wait_for_those_that_were_sent_ahead(open_job, trusting, monkeypatch):
    job = open_job("aaab")
    job.save_on_all(1)
    job.wire.calls.clear()
    early = job.start(lambda rank: job.ranks[rank].save(2, "sharded", None), [0, 1, 3])
    until(lambda: sum(map(len, job.wire.gathered)) == 2)
    monkeypatch.setattr(gathering, "GATHER_S", 10 * HANG_S)
    saves = [call.result(HANG_S) for call in early + job.start(lambda _: job.ranks[2].save(2, "sharded", None), [2])]
    assert [save.wait(HANG_S) and save.info.step for save in saves] == [2] * 4


def test_ranks_that_are_out_of_step_get_their_error_and_go_on(open_job):
    job = open_job()
    job.save_on_all(1)
    # The others come when both barriers have failed.
    errors = job.errors(lambda rank: job.save(2 + rank, rank), [0, 1])
    errors += job.errors(lambda rank: job.save(2, rank), [2, 3])
    assert all("the ranks are out of step" in error for error in errors), errors
    job.save_on_all(4)


def test_a_rank_that_must_send_its_inventory_holds_up_no_other(open_job, patient):
    job = open_job()
    job.save_on_all(1)
    job.wire.services["job"].service._generation._inventory.pop(1)
    job.save_on_all(2)
    assert job.wire.direct == []


def test_the_error_of_one_call_is_that_ranks_alone(open_job, patient):
    job = open_job()

    def confirm(rank):
        ballot = ["no ballot"] if rank == 1 else "ballot"
        return together.call_together(job.sessions[rank], Coordinator.confirm, ballot)

    calls = job.start(confirm)
    with pytest.raises(CheckpointError, match="unhashable"):
        calls.pop(1).result(HANG_S)
    assert [call.result(HANG_S) for call in calls] == [True] * 3
    assert job.wire.direct == []


def test_a_dead_speaker_costs_no_save_and_its_replacement_speaks_from_the_next(open_job, trusting):
    job = open_job()
    job.save_on_all(1)
    link = job.sessions[2].keeper
    with link.undisturbed():
        link.peer.endpoint.stop()
        link.process = None  # which is this one, and so would never be found dead
    job.save_on_all(2)
    assert job.sessions[3].speaker.keeper == link.name
    job.wire.calls.clear()
    job.save_on_all(3)
    assert job.wire.direct == []


def test_a_silent_speaker_costs_no_save_and_what_it_passes_on_later_spoils_none(open_job, no_save_is_deferred):
    job = open_job(keep=Keep(last=20, best=20, metric="loss"))

    def win(step, rank):
        job.ranks[rank].step(2 * step - 1, None)
        job.ranks[rank].step(2 * step, {"loss": 1 / step})
        job.ranks[rank].saver.settle()

    job.wire.holds_back = lambda method: method in ("speak", "ping")
    job.save_on_all(0)
    for session in job.sessions:
        session.speaker = session.joined.speaker  # so that an offer is held back too
    job.on_all(functools.partial(win, 1))
    job.wire.holds_back = lambda method: False
    for step in range(2, 11):
        job.on_all(functools.partial(win, step))
    with logs.captured() as warnings:
        assert job.wire.pass_on_late()
        assert job.sessions[0].coordinator.call(Coordinator.status).uploads == []
        job.on_all(functools.partial(win, 11))
        job.sessions[0].relay_log()
    assert warnings == []
    assert [info.step for info in list_checkpoints(job.sessions[0].settings.location.url)] == list(range(0, 23, 2))


def test_a_replaced_coordinator_gets_no_call_that_was_meant_for_the_one_before(open_job):
    job = open_job()
    job.wire.holds_back = lambda method: method in ("speak", "ping")
    job.save_on_all(1)
    job.wire.holds_back = lambda method: False
    first = job.sessions[0].joined.coordinator_id
    job.wire.services["job"].stop()
    until(lambda: all(session.joined.coordinator_id != first for session in job.sessions))
    job.wire.pass_on_late()  # a speaker may only find that its connection has gone
    assert set(map(str, job.wire.pass_on_late())) == {"the coordinator has been replaced"}
    job.save_on_all(2)


def test_a_join_that_the_coordinators_death_cuts_off_goes_to_its_replacement(open_job):
    job = open_job()
    job.save_on_all(1)
    coordinator = job.wire.services["job"]
    early = job.start(functools.partial(job.save, 2), [0, 1, 2])
    until(lambda: sum(not answer.done() for _, answer in list(coordinator.service._generation.joins.values())) == 3)
    coordinator.stop()
    assert [call.result(HANG_S).step for call in early + job.start(functools.partial(job.save, 2), [3])] == [2] * 4


def test_a_silent_coordinator_is_not_waited_for_twice(open_job, trusting, monkeypatch):
    monkeypatch.setattr(gathering, "MARGIN_S", 0.1 - Settings.of("run").timeout_s)
    job = open_job()
    job.wire.holds_back = lambda method: method == "hear"
    with pytest.raises(SilenceError, match="the coordinator did not answer"):
        together.call_together(job.sessions[1], Coordinator.confirm, "ballot")
    assert job.wire.direct == []
