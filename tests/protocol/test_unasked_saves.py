"""The saves that no schedule has asked for: for a score, and for safety."""

import pytest
import torch

from ckpt_service import Keep, Schedule, list_checkpoints, load
from ckpt_service.protocol import settings
from ckpt_service.protocol.coordinator.saving import scores
from tests.support import logs
from tests.support.counting import Counting, steps_in
from tests.support.local import Checkpointer, connect
from tests.support.stores.gated import Gate
from tests.support.waiting import until

ERRORS = {3: 9, 7: 5, 13: 2, 20: 6, 25: 4, 33: 7}
EVERY_TEN = Schedule(every_steps=10)


def listed(url, **options):
    return [(info.step, info.metrics) for info in list_checkpoints(url, **options)]


@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_score_between_saves_wins_with_its_own_weights_and_rank_0s_counts(cpu_ranks, tmp_path):
    def scenario(rank):
        job = Counting(rank.mesh(2))
        with Checkpointer(tmp_path, job.state, schedule=EVERY_TEN, keep=Keep(best=2, metric="error")) as ckpt:
            for step in range(1, 41):
                job.step()
                error = torch.tensor(ERRORS.get(step, 0) * (1 - 2 * rank.number))
                ckpt.step(step, {"error": error} if step in ERRORS else None)
            ckpt._rank.saver.settle()
            commits = connect(tmp_path).status().commits
            torch.distributed.barrier()  # the job has ended once any rank has closed
        return commits

    assert cpu_ranks(2, scenario)[0] == len([3, 7, 10, 13, 20, 25, 30, 40])
    assert listed(tmp_path) == [(13, {"error": 2}), (25, {"error": 4}), (40, {})]
    assert steps_in(load(tmp_path, step="best")) == {13}


def test_a_checkpoint_has_the_metrics_of_its_own_step_and_takes_one_place_among_the_best(tmp_path):
    job = Counting()
    with Checkpointer(tmp_path, job.state, keep=Keep(best=2, metric="score", mode="max")) as ckpt:
        ckpt.step(1, {"score": 1})
        ckpt.step(2, {"other": 5})
        assert ckpt.save(3).wait().metrics == {}
        ckpt.step(4, {"score": 8, "other": 6})
        assert ckpt.save(4).wait().metrics == {"score": 8, "other": 6}
    assert [step for step, _ in listed(tmp_path)] == [1, 4]


def test_a_winning_score_is_not_deferred_behind_a_slow_upload(tmp_path):
    gate, job = Gate(tmp_path), Counting()
    options = {"schedule": EVERY_TEN, "keep": Keep(best=1, metric="error"), "storage_options": gate.options}
    with Checkpointer(gate.url, job.state, **options) as ckpt, gate.holding():
        for step in range(1, 26):
            job.step()
            ckpt.step(step, {"error": 1} if step == 20 else None)
    assert steps_in(load(gate.url, step="best")) == {20}


@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_score_that_comes_at_every_step_is_only_sampled_after_a_while(tmp_path):
    job = Counting()
    with Checkpointer(tmp_path, job.state, schedule=Schedule(), keep=Keep(best=1, metric="loss")) as ckpt:
        for step in range(1, 60):
            job.step()
            ckpt.step(step, {"loss": -step if step != 12 else -99})
        ckpt.step(60, {"loss": -100})
        assert ckpt._rank._scores._offered_at == scores.RUNNING_STREAK + 1
    assert steps_in(load(tmp_path, step="best")) == {12}


def test_a_score_that_only_rank_0_has_holds_nobody_up_for_long_and_is_warned_of(cpu_ranks, tmp_path):
    def scenario(rank):
        job = Counting(rank.mesh(2))
        options = {"schedule": EVERY_TEN, "keep": Keep(best=1, metric="error")}
        with logs.captured() as lines, Checkpointer(tmp_path, job.state, **options) as ckpt:
            for step in range(1, 11):
                job.step()
                ckpt.step(step, {"error": step} if step in (5, 10) and rank.number == 0 else None)
        return lines

    (line,), () = cpu_ranks(2, scenario)
    assert "step 5 is not saved for its error, since rank 1 did not pass" in line
    assert listed(tmp_path) == [(10, {"error": 10})]


def step_until_saved(ckpt, job, url, count):
    commits = connect(url).status().commits

    def has_saved():
        job.step()
        ckpt.step(job.state["count"])
        return connect(url).status().commits >= commits + count

    until(has_saved)


@pytest.mark.parametrize("keep", [None, Keep(last=2)])
def test_with_no_schedule_a_job_saves_for_safety_and_keeps_only_the_newest_of_those(tmp_path, monkeypatch, keep):
    assert settings.Settings.of(tmp_path).safety_s == 30 * 60
    monkeypatch.setattr(settings, "SAFETY_S", 0.1)
    job = Counting()
    with Checkpointer(tmp_path, job.state, keep=keep) as ckpt:
        asked = []
        for _ in range(2):
            job.step()
            asked.append(ckpt.save(job.state["count"]).wait().path)
            step_until_saved(ckpt, job, tmp_path, 2)
    *older, newest = list_checkpoints(tmp_path)
    assert [info.path for info in older] == asked and steps_in(load(tmp_path)) == {newest.step}


def test_an_empty_schedule_or_a_reader_makes_no_safety_saves(tmp_path):
    for options in ({"schedule": Schedule()}, {"schedule": EVERY_TEN}, {"read_only": True}):
        assert settings.Settings.of(tmp_path, **options).safety_s is None


def test_a_safety_save_of_replicas_that_differ_is_made_again_as_a_local_one(cpu_ranks, tmp_path):
    def scenario(rank):
        model = torch.nn.Linear(2, 2)
        torch.nn.init.constant_(model.weight, rank.number)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(settings, "SAFETY_S", 0.1)
            ckpt = Checkpointer(tmp_path, {"model": model})
        with ckpt:
            steps = iter(range(1, 10**6))

            def has_saved():
                ckpt.step(next(steps))
                torch.distributed.all_reduce(found := torch.tensor(len(list_checkpoints(tmp_path))))
                return found

            until(has_saved)

    cpu_ranks(2, scenario)
    assert [info.kind for info in list_checkpoints(tmp_path)] == ["local"]
