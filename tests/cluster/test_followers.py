"""Followers in processes of their own, beside a TrainerGroup."""

import json
import os
import runpy
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest

from ckpt_service import Keep, Schedule, TrainerGroup, list_checkpoints
from tests.support.counting import Counting
from tests.support.offline import report_of
from tests.support.processes import ROOT, started
from tests.support.waiting import until

pytestmark = pytest.mark.slow


class Task:
    def setup(self, ctx):
        self.job = Counting(ctx.mesh)
        return self.job.state

    def step(self, _):
        self.job.step()

    def pid(self):
        return os.getpid()


@pytest.mark.soak
def test_four_followers_read_true_weights_through_a_kill_a_resize_and_a_rollback(cluster, tmp_path):
    def lines(name):
        log = tmp_path / name
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def all_reach(step, names):
        until(lambda: all(lines(name) and lines(name)[-1][0] == step for name in names), 120)

    url, script = tmp_path / "run", ROOT / "tests/support/cluster/follower.py"
    options = {"schedule": Schedule(every_steps=10, memory_every_steps=1), "keep": Keep(last=3), "use_gpu": False}
    with ExitStack() as stack:
        followers = {
            name: stack.enter_context(
                started(sys.executable, script, url, tmp_path / name, *["1"] * (name == "stalled"))
            )
            for name in ("first", "second", "killed", "stalled")
        }
        with TrainerGroup(Task, url, workers=2, **options) as group:
            group.train(15)
            all_reach(15, ("first", "second", "killed"))
            until(lambda: psutil.Process(followers["stalled"].pid).status() == psutil.STATUS_STOPPED)
            followers.pop("killed").kill()
            os.kill(group.call("pid")[1], signal.SIGKILL)
            assert group.train(60).recoveries
            all_reach(60, ("first", "second"))
            group.restore(step=50)
            all_reach(50, ("first", "second"))
            group.resize(1)
            followers["stalled"].send_signal(signal.SIGCONT)
            group.train(90)
        assert [follower.wait(60) for follower in followers.values()] == [0, 0, 0]
    for name in ("first", "second", "killed", "stalled"):
        for number, (step, _, values) in enumerate(lines(name)):
            has_lapsed = (name, number) == ("stalled", 0) and "cannot be read" in values
            assert values == [step] or has_lapsed, (name, number)
        assert name == "killed" or lines(name)[-1][::2] == [90, [90]]
    assert "memory" in {tier for _, tier, _ in lines("first")} and list_checkpoints(url)[-1].step == 90
    (job,) = report_of(url)["jobs"]
    endings = [stretch["ending"] for stretch in job["stretches"]]
    assert endings[0] == "failed" and "resized" in endings and job["ending"] == endings[-1] == "finished"


def test_the_example_of_an_evaluator_scores_the_last_step(cluster, tmp_path):
    scores = runpy.run_path(ROOT / "examples/evaluator.py")["main"](str(tmp_path), 100)
    assert scores[-1][0] == 100 and scores[-1][1] < 0.2
