"""One error ends no background loop, and none passes in silence."""

import itertools

import torch

from ckpt_service import Keep, Schedule, list_checkpoints
from ckpt_service.storage.run.retention import Selection
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job
from tests.support import logs
from tests.support.local import Checkpointer, connect
from tests.support.stores.gated import Gate
from tests.support.waiting import until


def test_an_unexpected_error_in_retention_is_reported_and_holds_no_save_up(tmp_path, monkeypatch):
    with logs.captured() as lines, Job(Location.of(tmp_path), Keep(last=1)) as job:
        job.open().save(1)
        with monkeypatch.context() as patch:
            patch.setattr(Selection, "surplus", lambda _: 1 / 0)
            job.save(2)
        job.save(3)
        assert sum("ZeroDivisionError" in line for line in lines) == 1
    assert [info.step for info in list_checkpoints(tmp_path)] == [3]


def test_the_control_thread_outlives_an_unexpected_error(tmp_path, monkeypatch):
    with logs.captured() as lines, Checkpointer(tmp_path, {"a": 1}, schedule=Schedule(every_s=0.1)) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(ckpt._rank._boundaries, "cast", lambda _: 1 / 0)
            steps = itertools.count(1)
            until(lambda: ckpt.step(next(steps)) and lines)
        count = len(list_checkpoints(tmp_path))
        until(lambda: ckpt.step(next(steps)) and len(list_checkpoints(tmp_path)) > count + 1)
    assert "ZeroDivisionError" in lines[0]


def test_a_deferred_save_and_an_unreachable_store_each_get_a_warning_and_a_figure(tmp_path):
    gate, state = Gate(tmp_path), {"weights": torch.ones(3)}
    options = {"schedule": Schedule(every_steps=1), "timeout_s": 8, "storage_options": gate.options}
    with logs.captured() as lines, Checkpointer(gate.url, state, **options) as ckpt:
        client = connect(gate.url)
        gate.cut_off()
        until(lambda: client.status().store_unreachable_s and lines)
        assert "has been unreachable for" in lines[0] and "storage is unreachable" in lines[0]
        gate.open()
        until(lambda: not client.status().store_unreachable_s)
        with gate.holding():
            ckpt.step(1), ckpt.step(2, {"loss": 3})
            until(lambda: "the save of step 2 is deferred" in lines[-1])
            assert client.status().deferred_saves == 1
            ckpt.step(3)
    assert [(info.step, info.metrics) for info in list_checkpoints(gate.url)] == [(1, {}), (3, {"loss": 3})]
