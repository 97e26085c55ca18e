"""A checkpoint goes to a job that drives its engine in another way, or is refused before anything is written."""

import pytest

from ckpt_service.errors import MismatchError
from tests.support import deepspeed
from tests.support.deepspeed.engines import Job, schedule
from tests.support.zoo import assert_same

pytestmark = deepspeed.MARKS


def test_a_loop_that_leaves_the_windows_to_the_engine_takes_over_with_a_whole_one(cpu_ranks):
    def run(rank):
        job = Job(rank, "zero2-bf16-accumulate")
        for number in range(3):  # as under Accelerate and Trainer, which call `step` only at the end
            job.engine.set_gradient_accumulation_boundary(number == 2)
            job.engine.backward(job.loss(number))
        job.engine.step()
        other = Job(rank, "zero2-bf16-accumulate")
        rank.restore(other.state, rank.save(job.state))
        steps = []
        for _ in range(3):
            other.take_batch()
            steps.append(other.engine.global_steps)
        assert steps == [1, 1, 2]

    cpu_ranks(2, run)


def test_a_scheduler_of_deepspeeds_and_one_of_torchs_do_not_take_each_others_state(cpu_ranks):
    def run(rank):
        from accelerate.scheduler import AcceleratedScheduler
        from deepspeed.runtime.lr_schedules import WarmupLR

        job = Job(rank, "zero2-bf16")
        optimizer = job.engine.basic_optimizer
        job.engine.lr_scheduler = None
        pair = WarmupLR(optimizer), AcceleratedScheduler(schedule(optimizer), optimizer)
        for saved, live in (pair, pair[::-1]):
            path = rank.save(job.state | {"scheduler": saved})
            job.train(1)
            weights = job.working()
            with pytest.raises(MismatchError, match="another kind of object: scheduler"):
                rank.restore(job.state | {"scheduler": live}, path)
            assert_same(job.working(), weights)

    cpu_ranks(2, run)
