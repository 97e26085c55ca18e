"""All ranks make, defer and fail the saves of a schedule alike."""

import logging
import time

import pytest
import torch
import torch.distributed as dist

from ckpt_service import CheckpointError, Schedule, list_checkpoints, load
from tests.support.local import Checkpointer
from tests.support.waiting import until
from tests.support.wide import switch


def test_a_schedule_saves_on_crossing_each_multiple(cpu_ranks, tmp_path):
    def scenario(rank):
        state = {"step": 0}
        with Checkpointer(tmp_path, state, schedule=Schedule(every_steps=4, kind="local")) as ckpt:
            for step in (1, 2, 3, 4, 5, 7, 9, 10, 12, 13):
                state["step"] = step
                assert ckpt.step(step, {"loss": torch.tensor(1 / step), "count": step}) == step
                if step in (4, 9):
                    until(lambda step=step: step in [info.step for info in list_checkpoints(tmp_path)])

    cpu_ranks(2, scenario)
    found = [
        (info.step, info.kind, info.metrics["count"], load(info.path)["step"]) for info in list_checkpoints(tmp_path)
    ]
    assert found == [(step, "local", step, step) for step in (4, 9, 12)]


def test_scheduled_saves_are_deferred_alike_while_storage_is_slow(cpu_ranks, gate):
    def scenario(rank):
        state = {"step": 0}

        def step():
            state["step"] += 1
            time.sleep(0.02 * rank.number)
            ckpt.step(state["step"])

        def is_committed():
            step()
            dist.broadcast(count := torch.tensor(len(list_checkpoints(gate.url))), 0)
            return count >= 2

        state["weights"] = torch.ones(3)
        with Checkpointer(gate.url, state, schedule=Schedule(every_steps=100), storage_options=gate.options) as ckpt:
            switch(gate.hold)
            for state["step"] in (99, 199, 200, 201):
                step()
            switch(gate.open)
            until(is_committed)
            # The last save is deferred as well, and closing makes it.
            switch(gate.hold)
            for state["step"] in (399, 499, 500):
                step()
            state["step"] = "past the last boundary"
            switch(gate.open)

    cpu_ranks(2, scenario)
    steps = [info.step for info in list_checkpoints(gate.url)]
    assert steps == [load(info.path)["step"] for info in list_checkpoints(gate.url)]
    assert (steps[0], steps[2:]) == (100, [400, 501])
    assert 202 < steps[1] < 300


def test_failed_scheduled_saves_warn_and_then_raise_on_all_ranks_at_one_step(cpu_ranks, gate):
    def scenario(rank):
        warnings = []
        handler = logging.Handler()
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("ckpt_service").addHandler(handler)
        schedule = Schedule(every_steps=1000, max_failures=2)
        with Checkpointer(
            gate.url, {"weights": torch.ones(3)}, schedule=schedule, storage_options=gate.options
        ) as ckpt:
            switch(gate.fail)
            ckpt.step(1000)
            with pytest.raises(CheckpointError, match=r"2 saves in a row have failed.* step 2000.* the gate is shut"):
                for step in range(2000, 2999):
                    ckpt.step(step)
                    time.sleep(0.01)
            switch(gate.open)
            ckpt.step(3000)
        logging.getLogger("ckpt_service").removeHandler(handler)
        return step, warnings

    (first, warnings), (second, _) = cpu_ranks(2, scenario)
    assert first == second
    assert ["step 1000 failed" in warnings[0], len(warnings)] == [True, 2]
    assert [info.step for info in list_checkpoints(gate.url)] == [3000]


def test_failures_that_nobody_waits_for_are_raised_by_a_later_save_or_the_close(cpu_ranks, gate):
    def scenario(rank):
        ckpt = Checkpointer(gate.url, {"weights": torch.ones(3)}, storage_options=gate.options)
        gate.fail()
        with pytest.raises(CheckpointError, match="6 saves in a row have failed"):
            for step in range(1, 20):
                ckpt.save(step)
        ckpt.save(30)
        with pytest.raises(CheckpointError, match=r"step 30 failed.* the gate is shut"):
            ckpt.close()
        with pytest.raises(CheckpointError, match="closed"):
            ckpt.step(2)

    cpu_ranks(1, scenario)
