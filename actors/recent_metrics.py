"""The metrics that a checkpoint carries: the latest value of each that was given since the save before."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.options import as_metrics

log = logging.getLogger("ckpt_service")


class RecentMetrics:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._has_warned = False

    def note(self, metrics: Mapping[str, Any] | None) -> None:
        """Keep the values as they are now. A tensor stays on its device, so that this waits for no kernel."""
        for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
            self._values[name] = value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)

    def merged_with(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        """Raises for `metrics` that are no numbers. Earlier ones that are none are left out, with a warning."""
        given = as_metrics(metrics)
        earlier: dict[str, float] = {}
        for name in self._values.keys() - given.keys():
            try:
                earlier |= as_metrics({name: self._values[name]})
            except CheckpointError as error:
                if not self._has_warned:
                    log.warning("a metric is left out of the checkpoint: %s", error)
                self._has_warned = True
        return dict(sorted(earlier.items())) | given

    def put_back(self, metrics: Mapping[str, float]) -> None:
        """For a save that was put off."""
        self._values = {**metrics, **self._values}

    def clear(self) -> None:
        self._values = {}
