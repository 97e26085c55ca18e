"""The metric that the `Rollback` of a Lightning job watches."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ckpt_service.integrations.patching import wrapped


class Gauge:
    """Gives the mean of what has been logged as `name` since the last optimizer step. It waits for no GPU.

    "loss" is the result of `training_step`, unless that logs it at each step.
    """

    def __init__(self, trainer: Any, name: str, patches: ExitStack) -> None:
        self._trainer = trainer
        self._name = name
        self._last_logged: Any = None
        self._sum: Any = None
        self._count = 0
        if name == "loss":
            patches.enter_context(wrapped(trainer.strategy, "training_step", self._note_result))

    def look(self) -> None:
        """Call this after each batch."""
        if not self._name or self._goes_by_result():
            return
        logged = self._logged()
        if logged is not None and logged is not self._last_logged:
            self._add(logged)
        self._last_logged = logged

    def take(self) -> Tensor | None:
        count = self._count
        self._count = 0
        if count == 0:
            return None
        if count == 1:
            return self._sum
        return self._sum / count

    def clear(self) -> None:
        """Forget what was logged before a restore."""
        self._count = 0
        self._last_logged = self._logged()

    def _add(self, value: Tensor) -> None:
        if self._count:
            value = self._sum + value
        self._sum = value
        self._count += 1

    def _logged(self) -> Any:
        """One that is logged both at each step and for the epoch takes turns between the two under its own name."""
        metrics = self._trainer._logger_connector._callback_metrics
        return metrics.get(f"{self._name}_step", metrics.get(self._name))

    def _goes_by_result(self) -> bool:
        if self._name != "loss":
            return False
        logged = self._trainer.fit_loop.epoch_loop._results.get("training_step.loss")
        return logged is None or not logged.meta.on_step

    def _note_result(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = training_step(*args, **kwargs)
        loss = result
        if isinstance(result, Mapping):
            loss = result.get("loss")
        if isinstance(loss, Tensor) and self._goes_by_result():
            self._add(loss.detach().float().mean())
        return result
