"""The metric that a Trainer's `Rollback` watches."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ckpt_service.integrations.patching import wrapped


class Gauge:
    """Gives "loss" and "grad_norm" at each step, and any other `name` when it has been logged. It waits for no GPU."""

    def __init__(self, trainer: Any, name: str, patches: ExitStack) -> None:
        self._name = name
        self._value: Any = None  # since the last step
        if name == "loss":  # Trainer's own sum runs over many steps, and hides NaN
            patches.enter_context(wrapped(trainer, "training_step", self._add_loss))
        elif name and name != "grad_norm":
            patches.enter_context(wrapped(trainer.callback_handler, "on_log", self._note_logged))

    def take(self, grad_norm: Any) -> Any:
        """Give the value at the step that has just been taken, or None."""
        if self._name == "grad_norm":
            return grad_norm
        value = self._value
        self.clear()
        return value

    def clear(self) -> None:
        self._value = None

    def _add_loss(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each batch's is already its share of the step's."""
        loss = training_step(*args, **kwargs)
        if self._value is None:
            self._value = loss.detach()
        else:
            self._value = self._value + loss.detach()
        return loss

    def _note_logged(self, on_log: Callable[..., Any], args: Any, state: Any, control: Any, logs: Any) -> Any:
        self._value = logs.get(self._name, self._value)
        return on_log(args, state, control, logs)
