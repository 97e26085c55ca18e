"""What the judge takes for a spike, and the last step that it then trusts."""

import math
import random

import pytest

from ckpt_service import Rollback
from ckpt_service.rank.rolling_back.spikes import SpikeJudge

ROLLBACK = Rollback(metric="loss")


def first_alarm(curve, noise=0.03, steps=600):
    judge, draw = SpikeJudge(ROLLBACK), random.Random(0).gauss
    for step in range(1, steps + 1):
        if judge.is_spike(step, curve(step) + draw(0, noise)):
            return step, judge.baseline.last_step_before_rise
        judge = SpikeJudge(ROLLBACK, judge.baseline)  # as after a restart
    return None


CALM = {
    "falling": lambda step: 2 + 8 * 0.98**step,
    "rising with the rate": lambda step: 1 + 4 * min(step, 100) / 100,
    "rising late and slowly": lambda step: 2 + max(0, step - 300) / 200,
    "below zero": lambda step: -5 - step / 100,
    "bad batches": lambda step: 2 + 50 * (step % 40 < ROLLBACK.patience - 1 and step > 30),
    "a drop": lambda step: 2 - (step > 300),
    "a scaler's overflows": lambda step: math.inf if step < 17 or step % 100 == 0 else 2,
}


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("curve", CALM)
def test_these_are_no_spikes(curve, noise):
    assert first_alarm(CALM[curve], noise) is None


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_a_jump_is_judged_against_the_curves_own_spread(scale):
    def curve(step):
        return scale * (2 + 0.5 * (step > 300))

    step, trusted = first_alarm(curve, 0.03 * scale)
    assert step == 300 + ROLLBACK.patience and 290 <= trusted <= 295
    assert first_alarm(curve, 0.3 * scale) is None


def test_a_rise_that_gathers_pace_is_dated_from_before_its_start():
    step, trusted = first_alarm(lambda step: 2 + 0.05 * (2 ** min(max(0, step - 300), 20) - 1))
    assert step < 315 and 290 <= trusted <= 300


def test_nan_rules_out_only_the_steps_from_its_own_on():
    assert first_alarm(lambda step: math.nan if step > 300 else 2, 0) == (300 + ROLLBACK.patience, 300)
