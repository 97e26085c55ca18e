"""Telling a spike of a metric from its noise, by its own recent level and spread.

A reading is *calm*, *high* or between the two. A *rise* lasts from one calm reading to the next, and is a spike once it
has had enough high ones. So a bad batch that the run absorbs is none. High readings teach nothing, and all others move
the level and the spread, so that those follow a warm-up or any other slow change.

`benchmarks/spikes.py` measures how often this misses a spike, and how often it sees one where there is none.
"""

import math

from ckpt_service.format.manifest import Baseline
from ckpt_service.options import Rollback

# The first readings are only learnt from.
WARM_UP_READINGS = 20
# The weight of the newest reading in each of the two means.
LEVEL_WEIGHT = 0.1
SPREAD_WEIGHT = 0.05
# The spread is taken to be at least this share of the level, or a metric with no noise would spike at any change.
MIN_SPREAD = 0.01
# A calm reading lies less than this many spreads above the level.
CALM_SPREADS = 2.0


class SpikeJudge:
    """Takes as long for each reading, which is well under a microsecond. It goes on from a checkpoint's `baseline`."""

    def __init__(self, rollback: Rollback, baseline: Baseline | None = None) -> None:
        assert rollback.metric
        if baseline is None or baseline.metric != rollback.metric:
            baseline = Baseline(rollback.metric)
        self._metric = rollback.metric
        self._threshold = rollback.threshold
        self._patience = rollback.patience
        self._level = baseline.level
        self._spread = baseline.spread
        self._readings = baseline.readings
        self._calm_step = baseline.calm_step
        self._highs = baseline.highs
        self._has_climbed = baseline.has_climbed

    @property
    def baseline(self) -> Baseline:
        return Baseline(
            self._metric,
            self._level,
            self._spread,
            self._readings,
            int(self._calm_step),
            self._highs,
            self._has_climbed,
        )

    def is_spike(self, step: int, value: float) -> bool:
        """Take the next reading, and say whether the metric has now spiked."""
        excess = value - self._level
        if self._readings < WARM_UP_READINGS:
            self._warm_up(step, excess)
            return False
        if not math.isfinite(excess):
            self._highs += 1
            return self._highs >= self._patience
        spread = max(self._spread, MIN_SPREAD * abs(self._level))
        if excess > self._threshold * spread:
            self._has_climbed = True
            self._highs += 1
            return self._highs >= self._patience
        if excess > CALM_SPREADS * spread:
            self._has_climbed = True
        else:
            self._calm_step = step
            self._highs = 0
            self._has_climbed = False
        self._level += LEVEL_WEIGHT * excess
        self._spread += SPREAD_WEIGHT * (abs(excess) - self._spread)
        return False

    def _warm_up(self, step: int, excess: float) -> None:
        if not math.isfinite(excess):
            return  # a GradScaler begins with overflows
        self._readings += 1
        self._calm_step = step
        self._level += max(LEVEL_WEIGHT, 1 / self._readings) * excess
        if self._readings > 1:
            self._spread += max(SPREAD_WEIGHT, 1 / (self._readings - 1)) * (abs(excess) - self._spread)
