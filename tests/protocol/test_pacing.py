"""An upload is spread over the time until the next save, and hurries for whoever waits."""

import asyncio
import threading

import pytest
import torch

from ckpt_service import Schedule, Staging, list_checkpoints, load
from ckpt_service.format import Kind
from ckpt_service.protocol import now
from ckpt_service.protocol.keeper import pace
from ckpt_service.protocol.messages.saving import SaveRequest
from ckpt_service.rank.saving import spread
from ckpt_service.storage.stores import Location
from tests.faults.job import Job
from tests.support.clock import on_a_virtual_clock
from tests.support.local import Checkpointer, connect
from tests.support.waiting import until


@pytest.fixture
def at_a_crawl(monkeypatch):
    """An upload that nothing hurries takes an hour."""
    monkeypatch.setattr(pace, "MIN_BYTES_PER_S", 1)
    monkeypatch.setattr(spread, "SPREAD_S", 3600)


@on_a_virtual_clock
async def test_a_paced_upload_is_spread_evenly_until_it_is_hurried():
    async def send():
        await paced.admit(10**9)
        return now()

    paced = pace.Pace(10**10, within_s=5)
    asyncio.get_running_loop().call_later(2.2, paced.hurried.set)
    assert await asyncio.gather(*(send() for _ in range(10))) == pytest.approx([0, 0.5, 1, 1.5, 2, *[2.2] * 5])


@pytest.mark.parametrize("who", ["the loop", "the next save", "an operator", "a restore"])
def test_an_upload_hurries_for_whoever_waits(tmp_path, at_a_crawl, who):
    with Checkpointer(tmp_path, state := {"weights": torch.rand(20_000_000)}) as ckpt, connect(tmp_path) as client:
        pending = ckpt.save(1)
        until(lambda: list(tmp_path.rglob("*.data")))
        assert not pending.done() and len(list(tmp_path.rglob("*.data"))) == 1
        if who == "an operator":
            (asking := threading.Thread(target=client.save)).start()
            until(lambda: ckpt.step(2) and not asking.is_alive())
        else:
            {"the loop": pending.wait, "the next save": lambda: ckpt.save(2), "a restore": ckpt.restore}[who]()
        until(pending.done)
    assert torch.equal(load(tmp_path, step=1)["weights"], state["weights"])


@pytest.mark.parametrize(
    ("schedule", "step", "step_s", "spread_s"),
    [
        (Schedule(), 7, 0.01, 5),
        (Schedule(every_steps=100), 100, 0.01, 0.5),
        (Schedule(every_steps=100), 190, 0.01, 0.05),
        (Schedule(every_steps=100), 100, 1, 5),
        (Schedule(every_steps=1), 1, 0, 0),
        (Schedule(every_s=3), 100, 0.01, 1.5),
    ],
)
def test_even_the_first_upload_takes_at_most_half_the_time_until_the_next_save(schedule, step, step_s, spread_s):
    request = SaveRequest(step, Kind.SHARDED)
    assert spread.Spread(schedule).seconds_for(request, step_s) == pytest.approx(spread_s)


def test_the_first_upload_of_a_job_with_quick_steps_defers_no_save(tmp_path, device, at_a_crawl, caplog):
    state = {"weights": torch.rand(20_000_000, device=device)}
    with Checkpointer(tmp_path, state, schedule=Schedule(every_steps=10)) as ckpt:
        for step in range(1, 21):
            ckpt.step(step)
            until(lambda: not ckpt._rank.saver.is_uploading)
    assert [info.step for info in list_checkpoints(tmp_path)] == [10, 20]
    assert "deferred" not in caplog.text


def test_the_pace_of_an_upload_defers_no_save_when_steps_become_quicker(tmp_path, at_a_crawl, monkeypatch, caplog):
    state = {"weights": torch.rand(20_000_000)}
    with Checkpointer(tmp_path, state, schedule=Schedule(every_steps=10)) as ckpt:
        monkeypatch.setattr(ckpt._rank.saver, "_step_s", lambda: 3600)
        for step in range(1, 15):
            ckpt.step(step)
        until(lambda: list(tmp_path.rglob("*.data")))
        assert len(list(tmp_path.rglob("*.data"))) == 1
        ckpt.step(15)
        until(lambda: not ckpt._rank.saver.is_uploading)
        ckpt.step(20)
    assert [info.step for info in list_checkpoints(tmp_path)] == [10, 20]
    assert "deferred" not in caplog.text


def test_all_ranks_hurry_when_one_waits(tmp_path, at_a_crawl):
    with Job(Location.of(tmp_path), staging=Staging(host_bytes=2 << 20)) as job:
        job.open()
        for state in job._states:
            state["large"] = [torch.zeros(200_000) for _ in range(4)]
        first, _ = (rank.save(1, "sharded", None) for rank in job._ranks.values())
        assert first.wait(60) and first.info.step == 1
