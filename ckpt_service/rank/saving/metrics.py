"""The metrics that a checkpoint carries: those that were given at its own step."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.options import as_metrics

log = logging.getLogger("ckpt_service")


class GpuScalar:
    """A number on its way from a GPU. The training thread never waits for it."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        self._value = tensor.detach().to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(blocking=True))

    @property
    def has_arrived(self) -> bool:
        return self._copied.query()

    def __float__(self) -> float:
        self._copied.synchronize()
        return float(self._value.item())


def gpu_of(metrics: Mapping[str, Any]) -> torch.device | None:
    """Give a GPU that reading these metrics of `merged_with` waits for, if there is one."""
    return next((value.device for value in metrics.values() if isinstance(value, GpuScalar)), None)


def _as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check metrics as `as_metrics` does, but wait for no GPU."""
    if not isinstance(metrics, Mapping):
        return as_metrics(metrics)
    numbers: dict[str, Any] = {}
    for name, value in metrics.items():
        is_on_gpu = type(value) is Tensor and value.is_cuda and value.numel() == 1 and not value.is_complex()
        if isinstance(name, str) and is_on_gpu:
            numbers[name] = GpuScalar(value)
        elif isinstance(name, str) and isinstance(value, GpuScalar):
            numbers[name] = value
        else:
            numbers |= as_metrics({name: value})
    return numbers


class RecentMetrics:
    """Holds what `step` was given at the last step that had any metrics, for a `save` of that same step."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._step: int | None = None
        self._has_warned = False

    def note(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        """Keep the values as they are now. A tensor stays on its device, so that this waits for no kernel."""
        if step != self._step:
            self._step = step
            self._values = {}
        if not isinstance(metrics, Mapping):
            return
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                self._values[name] = value.detach().clone()
            else:
                self._values[name] = copy.copy(value)

    def merged_with(self, step: int, metrics: Mapping[str, Any] | None) -> dict[str, Any]:
        """Give those noted at `step` and `metrics`, for `float` to read. A noted one that is no number is left out."""
        given = _as_numbers(metrics)
        if step != self._step:
            return given
        earlier: dict[str, Any] = {}
        for name in self._values.keys() - given.keys():
            try:
                earlier |= _as_numbers({name: self._values[name]})
            except CheckpointError as error:
                if not self._has_warned:
                    log.warning("a metric is left out of the checkpoint: %s", error)
                self._has_warned = True
        return dict(sorted(earlier.items())) | given

    def clear(self) -> None:
        self._values = {}
