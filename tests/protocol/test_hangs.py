"""A real rank that hangs shows in the log, the status and the report, and the next job knows how long steps take."""

import socket
import threading
import time
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from ckpt_service import Schedule
from ckpt_service.cli.commands import status
from ckpt_service.protocol.coordinator.hangs import pace, stall, watch
from ckpt_service.protocol.coordinator.reporting import recorder
from ckpt_service.rank.control import voter
from ckpt_service.results import Hang, Stack
from ckpt_service.storage.run import Run, Writer
from ckpt_service.storage.run.record import (
    Culprit,
    Ending,
    Fate,
    Incident,
    IncidentKind,
    JobRecord,
    Sample,
    Stretch,
    newest_record,
    write_record,
)
from ckpt_service.storage.stores import Location
from tests.support import local
from tests.support.offline import command, report_of
from tests.support.waiting import until

MARKUP = "<script>\x1b[2J"


@pytest.fixture
def hurried(monkeypatch):
    for module, name, value in [
        (voter, "_POLL_S", 0.05),
        (watch, "TICK_S", 0.05),
        (watch, "LOOK_EVERY_S", 0.2),
        (pace, "MIN_STALL_S", 0.5),
        (pace, "MIN_LAG_S", 0.3),
        (recorder, "WRITE_EVERY_S", 0.1),
        (stall, "_BUSY_CORES", 1000),  # the test shares the rank's process
        (stall, "_MOVED_IO_BYTES", 1 << 60),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("call", ["step", "save"])
def test_a_hang_is_told_everywhere_and_once_it_has_passed_it_is_only_a_long_step(tmp_path, hurried, caplog, call):
    def train():
        for step in range(1, 12):
            time.sleep(0.03)
            getattr(ckpt, call)(step)
        evaluate()
        getattr(ckpt, call)(12)

    def evaluate():
        may_go_on.wait()

    may_go_on, host = threading.Event(), socket.gethostname()
    with local.Checkpointer(tmp_path, {"count": 1}, schedule=Schedule()) as ckpt, local.connect(tmp_path) as client:
        (training := threading.Thread(target=train)).start()
        try:
            found = until(lambda: (now := client.status()).hang and "in evaluate" in now.hang.cause and now)
            assert (found.state, [(lag.rank, lag.host, lag.step) for lag in found.lagging]) == ("hung", [(0, host, 11)])
            assert found.hang.cause.startswith(f"rank 0 on {host} hung after step 11, idle at ")
            assert {"lagging", "hang"} <= dict(status._rows(found)).keys()
            until(lambda: found.hang.cause in caplog.text)
            until(lambda: report_of(tmp_path)["parts"]["hung"] > 0.5)
            assert "The last job is hung at step 11" in command("report", tmp_path)
        finally:
            may_go_on.set()
            training.join()
        until(lambda: client.status().state == "running")
        until(lambda: "did not hang after all" in caplog.text)
    passed = report_of(tmp_path)
    assert (passed["parts"]["hung"], passed["hangs"][-1]["has_passed"], passed["failures"]) == (0, True, [])
    longest_s = passed["jobs"][0]["longest_step_s"]
    assert longest_s > 0.5

    run = Run(Location.of(tmp_path).open())
    Writer.take_over(run)  # as a command does, which leaves no record
    assert newest_record(run).epoch == 1
    with local.Checkpointer(tmp_path, {"count": 1}):
        until(lambda: (job := newest_record(run)).epoch == 3 and job.longest_step_s == longest_s)


def test_the_report_counts_hung_time_apart_and_shows_each_cause_as_text(tmp_path):
    run = Run(Location.of(tmp_path).open())
    Writer.take_over(run)
    stack = Stack(1, [1], [MARKUP], "idle", [f"{MARKUP}.py:1 in load"])
    hang = Hang(1100, 100, 50, f"rank 1 on {MARKUP} hung", [1], [MARKUP], "", [stack])
    hung = Stretch(2, [Sample(1000, 0, 0), Sample(1100, 100, 0)], held_s=45, ended_at=1150, hosts=2, hung_at=1100)
    hung = replace(hung, ending=Ending.FAILED, cause=hang.cause, culprit=Culprit(Fate.HUNG, 1, MARKUP))
    killed = Stretch(2, [Sample(1160, 90, 0), Sample(1180, 110, 0)], "memory", ended_at=1180, hosts=2)
    killed = replace(killed, ending=Ending.FAILED, cause="it died", culprit=Culprit(Fate.DIED, 1, MARKUP, "SIGKILL"))
    last = Stretch(2, [Sample(1190, 110, 0), Sample(1200, 120, 0)], "memory")
    incidents = [Incident(1195, 115, kind, f"{kind} {MARKUP}") for kind in IncidentKind]
    job = JobRecord(1, 1000, 1200, Ending.FINISHED, stretches=[hung, killed, last], incidents=incidents, hangs=[hang])
    write_record(run, 1, job.encode())

    found = report_of(tmp_path)
    parts = {part: seconds for part, seconds in found["parts"].items() if seconds}
    assert (parts, found["goodput"]) == ({"training": 120, "repeated": 10, "hung": 50, "recovering": 20}, 0.6)
    assert [list(one.values())[3:] for one in found["failures"]] == [
        ["hung", 1, MARKUP, None],
        ["died", 1, MARKUP, "SIGKILL"],
    ]
    assert found["suspect_hosts"] == [{"host": MARKUP, "failures": 2}]
    assert found["rollbacks"] == [{"at": 1195, "step": 115, "cause": f"rollback {MARKUP}"}]
    assert found["damaged"] == [{"at": 1195, "step": 115, "cause": f"damage {MARKUP}"}]
    assert found["hangs"][0]["stacks"][0]["frames"] == stack.frames

    text = command("report", tmp_path, "--html", tmp_path / "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "script" not in tags and tags.count("rect") == 1
    for shown in (text, "".join(texts)):
        assert "\x1b" not in shown
        for words in ("{}.py:1 in load", "rollback {}", "damage {}", "The host {} was the cause of 2 failures"):
            assert words.format("<script>\\x1b[2J") in shown
