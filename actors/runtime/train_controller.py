"""What we use of the private interfaces of Ray Train's controller, from one of its workers."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.context import get_train_context


def has_validation_function() -> bool:
    return bool(get_train_context().has_validation_fn)


def call_at_shutdown(function: Callable[[], None], timeout_s: float) -> None:
    """Have the controller call it after its last validation, and before `fit` returns. It replaces an earlier one."""
    controller: Any = get_train_context().controller_actor
    ray.get(controller.__ray_call__.remote(_install, function), timeout=timeout_s)


class _AtShutdown(ControllerCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    async def before_controller_shutdown(self) -> None:
        await asyncio.to_thread(self.function)


def _install(controller: Any, function: Callable[[], None]) -> None:
    callbacks = controller._controller_callbacks
    if isinstance(callbacks[-1], _AtShutdown):
        callbacks[-1].function = function
    else:
        callbacks.append(_AtShutdown(function))
