"""One error ends no background loop, and none passes in silence."""

import asyncio
import itertools
import threading

import torch

from ckpt_service import Keep, Schedule, list_checkpoints
from ckpt_service.protocol.coordinator.reporting import recorder
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.storage.run import Run, Writer
from ckpt_service.storage.run.record import Ending, read_record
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
            ckpt.step(3, {"rate": 4})
    assert [(info.step, info.metrics) for info in list_checkpoints(gate.url)] == [(1, {}), (3, {"rate": 4})]


def test_whoever_ends_a_job_second_waits_for_its_record_too(tmp_path, monkeypatch):
    is_writing, may_write, write = threading.Event(), threading.Event(), recorder.write_record
    run = Run(Location.of(tmp_path).open())
    Writer.take_over(run)

    def write_when_allowed(*arguments):
        is_writing.set()
        assert may_write.wait(60)
        write(*arguments)

    async def end_twice():
        one = recorder.Recorder(Journal())
        await one.open(run, 1, is_new=True)
        one.end_job(Ending.FINISHED)
        first = asyncio.create_task(one.close())
        one._tasks.stop_repeating()  # so that the write which is held is the last one
        await asyncio.to_thread(is_writing.wait)
        second = asyncio.create_task(one.close())
        await asyncio.sleep(0)
        has_waited = not second.done()
        may_write.set()
        await asyncio.gather(first, second)
        return has_waited

    monkeypatch.setattr(recorder, "write_record", write_when_allowed)
    assert asyncio.run(end_twice())
    assert read_record(run, 1).ending is Ending.FINISHED
