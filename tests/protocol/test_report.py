"""A run's record is small, true and never in a save's way, and the report is what happened."""

import asyncio
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from html.parser import HTMLParser

import pytest
import torch

from ckpt_service import CheckpointError, Keep, Schedule, load
from ckpt_service.protocol.coordinator.reporting import recorder
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.messages.job import RankProgress, StretchStart
from ckpt_service.protocol.messages.saving import SaveRequest, Tier
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Run
from ckpt_service.storage.run.record import Ending, read_records
from ckpt_service.storage.stores import Location
from ckpt_service.storage.stores.local import LocalStore
from tests.support import local
from tests.support.offline import command, report_of

MARKUP = '<script>alert("x")</script>&amp;\x1b[2J\udc80'


class Slow:
    """Makes a save and a restore take long enough to count."""

    def state_dict(self):
        time.sleep(0.15)
        return {}

    def load_state_dict(self, _):
        time.sleep(0.25)


def test_the_parts_add_up_to_the_wall_time_and_each_is_near_what_the_script_has_timed(tmp_path):
    truth, steps_s, clock = Counter(), {}, [time.time()]

    def lap():
        clock.append(time.time())
        return clock[-1] - clock[-2]

    def train(ckpt, steps):
        for step in steps:
            time.sleep(0.06)
            truth["repeated"] += steps_s.get(step, 0)
            steps_s[step] = lap()
            ckpt.step(step, {MARKUP: step})
            truth["saving"] += lap()

    @contextmanager
    def job():
        with suppress(ValueError), local.Checkpointer(tmp_path, {"slow": Slow()}, schedule=Schedule(10)) as ckpt:
            time.sleep(0.3)
            truth["starting"] += lap()
            step = ckpt.restore().step
            truth["restoring" if step else "starting"] += lap()
            yield ckpt, step
        truth["saving"] += lap()

    for last in (18, 27):
        with job() as (ckpt, step):
            train(ckpt, range(step + 1, last + 1))
            raise ValueError(MARKUP)
        time.sleep(0.5)
        truth["down"] += lap()
    with job() as (ckpt, step):
        train(ckpt, range(step + 1, 36))
        ckpt.restore(step=30)
        truth["restoring"] += lap()
        train(ckpt, range(31, 41))
    truth["training"], found, wall_s = sum(steps_s.values()), report_of(tmp_path), clock[-1] - clock[0]
    assert sum(found["parts"].values()) == pytest.approx(found["wall_s"])
    assert found["parts"] == pytest.approx({part: truth[part] for part in found["parts"]}, abs=0.05 * wall_s)
    assert found["goodput"] == pytest.approx(truth["training"] / wall_s, abs=0.05)
    assert [(one["step"], one["cause"]) for one in found["failures"]] == [
        (step, f"rank 0 on {socket.gethostname()} raised ValueError: {MARKUP}") for step in (18, 27)
    ]
    saves = [save for one in found["jobs"] for save in one["saves"]]
    assert found["repeated_steps"] == 8 + 7 + 5 and [save["step"] for save in saves] == [10, 20, 30, 40]
    advice = found["advice"]
    assert min(save["cost_s"] for save in saves) >= 0.15 and advice["save_cost_s"] >= 0.15
    assert advice["interval_s"] >= (2 * advice["save_cost_s"] * advice["between_failures_s"]) ** 0.5 * 0.999

    assert (
        "\x1b" not in (text := command("report", tmp_path, "--html", tmp_path / "page.html")) and "2 failures" in text
    )
    tags, texts, parser = Counter(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.update([tag]), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not tags.keys() & {"script", "link", "img"} and tags["circle"] == 4
    assert '<script>alert("x")</script>&amp;\\x1b[2J\\udc80' in texts


@pytest.mark.parametrize(
    ("ending", "words"), [("finished", "finished"), ("stopped", "on request"), ("failed", "KeyError")]
)
def test_the_status_of_a_job_that_has_ended_says_how(tmp_path, monkeypatch, ending, words):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ckpt_service.actors.service.client.is_on_ray", lambda: False)
    with suppress(KeyError), local.Checkpointer(tmp_path, {"count": 0}) as ckpt:
        ckpt.save(step := 3).wait()
        if ending == "failed":
            raise KeyError
        ckpt.request_stop() if ending == "stopped" else None
        while ending == "stopped" and not ckpt.should_stop:
            step = ckpt.step(step + 1)
    text = command("status", tmp_path, status=1)
    assert words in text and f"at step {step}" in text and "no live job" in text
    assert f'"ending": "{ending}"' in command("status", tmp_path, "--json", status=1)


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_wait_for_a_commit_counts_as_saving_if_it_is_the_loop_that_waits(tmp_path, monkeypatch, on_another_thread):
    put = LocalStore.put
    monkeypatch.setattr(LocalStore, "put", lambda *args: (time.sleep(0.5 * args[1].endswith(".data")), put(*args))[1])
    with local.Checkpointer(tmp_path, {"weights": torch.ones(2)}) as ckpt, ThreadPoolExecutor(1) as other:
        for step in (1, 2, 3):
            pending = ckpt.save(step)
            assert (other.submit(pending.wait).result() if on_another_thread else pending.wait()).step == step
        ckpt.step(4)
    assert report_of(tmp_path)["parts"]["training" if on_another_thread else "saving"] >= 1


def test_a_job_that_forgets_to_restore_is_told_at_once_and_undoes_no_work_in_the_report(tmp_path, caplog):
    def train(last):
        with local.Checkpointer(tmp_path, {"count": 1}, schedule=Schedule(every_steps=10)) as ckpt:
            for step in range(1, last + 1):
                time.sleep(0.01)
                ckpt.step(step)

    train(20)
    kept_s = report_of(tmp_path)["parts"]["training"]
    train(2)
    assert caplog.text.count("no save will be made") == 1
    with pytest.raises(CheckpointError, match="has not restored from it"):
        train(10)
    found = report_of(tmp_path)
    assert (found["repeated_steps"], len(found["failures"])) == (0, 1) and found["parts"]["training"] == kept_s >= 0.2


@pytest.mark.parametrize(("steps", "saves", "is_warned"), [(3, False, True), (3, True, False), (0, False, False)])
def test_a_loop_with_no_schedule_that_never_saves_is_warned(tmp_path, caplog, steps, saves, is_warned):
    with local.Checkpointer(tmp_path, {"count": 1}) as ckpt:
        for step in range(steps):
            ckpt.step(step + 1)
        if saves:
            ckpt.save(steps)
        ckpt.close()
    assert caplog.text.count("has saved nothing") == is_warned


def test_the_cause_of_a_failure_goes_on_past_a_colon_and_ls_points_to_a_plug_ins_run(tmp_path):
    with suppress(ValueError), local.Checkpointer(tmp_path / "ckpt-service", {"count": 1}):
        raise ValueError("these differ:\n  the first\n  the second")
    assert report_of(tmp_path / "ckpt-service")["failures"][0]["cause"].endswith("these differ: the first")
    assert f"Try {tmp_path}/ckpt-service" in command("ls", tmp_path, with_stderr=True)
    assert "nothing is stored there" in command("ls", tmp_path / "typo", with_stderr=True)


def test_a_record_that_cannot_be_written_or_read_costs_no_save(tmp_path, caplog):
    (tmp_path / "records").touch()
    with local.Checkpointer(tmp_path, {"count": 1}) as ckpt:
        ckpt.save(1).wait()
    assert "no record of a job" in command("report", tmp_path, status=1)
    (tmp_path / "records").unlink()
    for step in (2, 3):
        with local.Checkpointer(tmp_path, {"count": 1}) as ckpt:
            ckpt.restore()
            ckpt.save(step).wait()
    (tmp_path / "records/000002").write_bytes(b"torn")
    assert [job["epoch"] for job in report_of(tmp_path)["jobs"]] == [3]


async def record_a_long_job(run, saves, restore_every):
    """A step takes a second, each tenth is saved at a cost of 0.1 s, and each failure repeats five steps."""
    now, kept = 1e9, recorder.Recorder(Journal())
    kept._job.began_at = now
    await kept.open(run, 1, is_new=True)
    start = StretchStart(now, 0, 0.0)
    for number in range(1, saves + 1):
        now += 10.1
        kept.on_progress(progress := RankProgress(2 * number, 10 * number, 0.1 * (number - 1), None, now, start), 8)
        kept.on_save(progress)
        info = CheckpointInfo(10 * number, "sharded", "", 8, 10**9, {}, now)
        kept.on_outcome(SaveRequest(info.step, "sharded", progress=progress), Tier.STORAGE, info)
        if number % restore_every == 0:
            kept.on_progress(RankProgress(2 * number + 1, info.step + 5, 0.1 * number, None, now + 5.1, start), 8)
            kept.end_stretch(Ending.FAILED, "rank 3 died", now + 5.1)
            start = StretchStart(now := now + 20, info.step, 0.1 * number, 2.0, "memory")
    kept.end_job(Ending.FINISHED)
    await kept.close()


@pytest.mark.parametrize("restore_every", [1500, 7])
def test_the_record_of_ten_thousand_saves_is_small_and_spans_the_job(tmp_path, restore_every):
    (tmp_path / "epochs").mkdir()
    (tmp_path / "epochs/000001").touch()
    asyncio.run(record_a_long_job(run := Run(Location.of(tmp_path).open()), 10_000, restore_every))
    (job,) = read_records(run)
    assert (tmp_path / "records/000001").stat().st_size < 150_000 and (job.commits, job.step) == (10_000, 100_000)
    assert max(later.step - save.step for save, later in zip(job.saves, job.saves[1:], strict=False)) < 3000
    assert report_of(tmp_path)["repeated_steps"] == 5 * min(10_000 // restore_every, recorder.MAX_STRETCHES - 1)


def test_best_is_what_keep_ranks_first_for_the_job_and_for_every_reader(tmp_path):
    state = {"weight": torch.zeros(1)}
    with local.Checkpointer(tmp_path / "run", state, keep=Keep(last=9, best=1, metric="score", mode="max")) as ckpt:
        for step, score in enumerate([1, 7, float("nan"), 3], 1):
            state["weight"] += 1
            ckpt.save(step, metrics={"score": score, "loss": -step}).wait()
        assert ckpt.restore(step="best").step == 2 == state["weight"]
    assert [load(tmp_path / "run", step="best", metric=name)["weight"] for name in (None, "loss")] == [2, 4]
    for options, step in (((), 2), (("--metric", "score", "--mode", "min"), 1)):
        assert json.loads(command("show", tmp_path / "run", "--step", "best", *options, "--json"))["step"] == step
    assert "They have: score, loss" in command("show", tmp_path / "run", "--step=best", "--metric=x", status=1)
    with local.Checkpointer(tmp_path / "plain", state) as ckpt:
        ckpt.save(1, metrics={"loss": 1})
        for step, cause in (("best", "name the metric"), ("last", 'a whole number or "best"')):
            with pytest.raises(CheckpointError, match=cause):
                ckpt.restore(step=step)


def test_an_error_that_meets_close_in_a_finally_is_the_cause(tmp_path):
    ckpt = local.Checkpointer(tmp_path, {"count": 0})
    with pytest.raises(ZeroDivisionError):
        try:
            ckpt.step(1 // 0)
        finally:
            ckpt.close()
    (failure,) = report_of(tmp_path)["failures"]
    assert (failure["fate"], failure["rank"]) == ("raised", 0) and "ZeroDivisionError" in failure["cause"]
