"""A save that the loop has not called for itself waits for the end of gradient accumulation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from ckpt_service import Schedule, list_checkpoints
from ckpt_service.rank.saving import accumulation
from tests.support import logs, zoo
from tests.support.local import Checkpointer, connect
from tests.support.waiting import until


def steps(url):
    return [info.step for info in list_checkpoints(url)]


class Loop:
    """Its steps count micro-batches, four to an update."""

    def __init__(self, model=None, set_to_none=True):
        self.model, self.set_to_none, self.step = model or nn.Linear(3, 1), set_to_none, 0
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def advance(self, ckpt, scale=1):
        (scale * self.model(torch.ones(3)).sum()).backward()
        self.step += 1
        if self.step % 4 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad(self.set_to_none)
        ckpt.step(self.step)


@pytest.mark.sweep("cpu-fsdp2")
@pytest.mark.parametrize("layout", ["ddp", "fsdp1-orig", "fsdp2"])
def test_a_scheduled_save_waits_and_the_resume_is_exact(ranks, tmp_path, layout):
    def scenario(rank):
        def train(url, stop):
            job = zoo.build(rank, layout)
            with Checkpointer(url, job.state, schedule=Schedule(every_steps=5)) as ckpt:
                step = ckpt.restore().step
                while step < stop:
                    job.loss(step).backward()
                    if step % 4 == 3:
                        job.optimizer.step()
                        job.optimizer.zero_grad()
                    step = ckpt.step(step + 1)
            return job.whole()

        train(tmp_path / "broken", 11)
        zoo.assert_same(train(tmp_path / "broken", 12), train(tmp_path / "whole", 12))

    ranks(2, scenario)
    assert steps(tmp_path / "broken") == [8, 12]


def test_a_rank_whose_gradients_are_zero_waits_with_the_others(cpu_ranks, tmp_path):
    def scenario(rank):
        loop = Loop(set_to_none=False)
        with Checkpointer(tmp_path, loop.state, schedule=Schedule(every_steps=6, kind="local")) as ckpt:
            while loop.step < 12:
                loop.advance(ckpt, scale=rank.number)

    cpu_ranks(2, scenario)
    assert steps(tmp_path) == [8, 12]


def test_a_snapshot_waits_too(tmp_path):
    loop = Loop()
    with Checkpointer(tmp_path, loop.state, schedule=Schedule(memory_every_steps=3)) as ckpt:
        while loop.step < 7:
            loop.advance(ckpt)
        assert ckpt.restore().step == 4


@pytest.mark.parametrize("request_of", ["an operator", "a stop"])
def test_an_operators_save_and_a_stop_wait(tmp_path, request_of):
    loop = Loop()
    with Checkpointer(tmp_path, loop.state) as ckpt, ThreadPoolExecutor(1) as thread:
        loop.advance(ckpt)
        asked = thread.submit(connect(tmp_path).save if request_of == "an operator" else ckpt.request_stop)
        until(lambda: ckpt._rank._boundaries.last_command)
        for _ in range(3):
            assert not (ckpt.should_stop or steps(tmp_path))
            loop.advance(ckpt)
        asked.result()
        assert ckpt.should_stop == (request_of == "a stop")
    assert steps(tmp_path) == [4]


def test_a_stop_whose_window_never_ends_says_that_it_has_not_saved(tmp_path):
    loop = Loop()
    with logs.captured() as lines, Checkpointer(tmp_path, loop.state) as ckpt:
        loop.advance(ckpt)
        ckpt.request_stop()
        until(lambda: ckpt._rank._boundaries.last_command)
        loop.advance(ckpt)
    assert steps(tmp_path) == []
    assert "the save that was asked for was never made: the loop has ended before its next optimizer step" in lines


def test_the_gradients_that_a_generator_leaves_for_its_critic_hold_nothing_up(tmp_path):
    models = [nn.Linear(3, 3), nn.Linear(3, 1)]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    with Checkpointer(tmp_path, {"models": models, "optimizers": optimizers}, schedule=Schedule(2)) as ckpt:
        for step in range(1, 5):
            for optimizer in reversed(optimizers):
                optimizer.zero_grad()
                models[1](models[0](torch.ones(3))).sum().backward()
                optimizer.step()
            ckpt.step(step)
    assert steps(tmp_path) == [2, 4]


@pytest.mark.parametrize("has_stepped", [False, True])
def test_an_idle_optimizer_of_the_same_parameters_holds_nothing_up(tmp_path, has_stepped):
    model = nn.Linear(3, 1)
    idle, working = torch.optim.SGD([model.bias, model.weight]), torch.optim.AdamW(model.parameters())
    with Checkpointer(tmp_path, {"model": model, "optimizers": [idle, working]}, schedule=Schedule(3)) as ckpt:
        for step in range(1, 7):
            if step % 2:
                model.zero_grad()
            model(torch.ones(3)).sum().backward()
            if step % 2 == 0:
                (idle if has_stepped and step == 2 else working).step()
            ckpt.step(step)
    assert steps(tmp_path) == [4, 6]


@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_loop_that_always_has_gradients_is_saved_after_a_while_with_a_warning(tmp_path):
    loop = Loop()
    with logs.captured() as lines, Checkpointer(tmp_path, loop.state, schedule=Schedule(every_steps=20)) as ckpt:
        for step in range(1, 41):
            loop.optimizer.step()
            loop.model(torch.ones(3)).sum().backward()
            ckpt.step(step)
    assert steps(tmp_path) == [20 + accumulation.MAX_UPDATES, 40]
    assert [line.partition(" of gradient")[0] for line in lines] == ["step 36 is saved inside a window"]
