"""Random poison, schedules, rules and crashes. No weight ends up with a poisoned batch, and no skip is forgotten."""

import random
from contextlib import suppress

import pytest

from ckpt_service import Keep, Rollback, Schedule
from ckpt_service.rank.rolling_back.spikes import WARM_UP_READINGS
from tests.support.local import Checkpointer
from tests.support.troubled import Troubled

STEPS = 150


class CrashError(Exception):
    pass


@pytest.mark.sweep("0", "1")
@pytest.mark.parametrize("seed", range(40))
def test_a_run_gets_through(tmp_path, seed):
    rng = random.Random(seed)
    poison = {"nans": set(rng.sample(range(3, 120), 2)), "harms": set(rng.sample(range(60, 120), 1))}
    options = {
        "schedule": Schedule(rng.choice([3, 10, 25]), memory_every_steps=rng.choice([None, 1, 7])),
        "keep": rng.choice([None, Keep(last=1), Keep(last=3), Keep(every_steps=50)]),
        "rollback": Rollback(["loader"], "loss", max_tries=6),
        "incremental": rng.random() < 0.3,
    }
    skipped = set()
    step = 0
    while step < STEPS:
        job = Troubled(**poison, delay=rng.randrange(3))
        with suppress(CrashError), Checkpointer(tmp_path, job.state, **options) as ckpt:
            step = ckpt.restore().step
            while step < STEPS:
                ended = step + 1
                step = job.train(ckpt, step, ended, len(job.jumps) + 1)
                assert job.loader.position not in skipped or step < ended
                if step < ended:
                    skipped |= set(range(job.batches[-1] + 1, job.loader.position + 1))
                if step < STEPS and rng.random() < (0.5 if step < ended else 0.01):
                    raise CrashError
    assert len(job.batches) == STEPS and job.batches == sorted(set(job.batches))
    assert not set(job.batches) & (skipped | poison["nans"])
    assert not set(job.batches[WARM_UP_READINGS + 5 :]) & poison["harms"]  # which are learnt as normal until then
