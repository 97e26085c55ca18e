"""What the hooks on `optimizer.step` have seen: whether they can be relied on, and whether gradients are waiting."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckpt_service.state import fsdp2
from ckpt_service.state.gradients import GradientMark
from ckpt_service.state.optimizer_save import unwrapped


class OptimizerWatch:
    """Calls `before_step` before the step of any optimizer, since one that is not listed may train the same tensors."""

    def __init__(self, state: Mapping[str, Any], before_step: Callable[[], None]) -> None:
        self._state, self._before_step = state, before_step
        self._marks: WeakKeyDictionary[Optimizer, GradientMark] = WeakKeyDictionary()
        self._was_captured = False
        self.steps = 0
        self._hooks = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def sees_every_step(self) -> bool:
        """A step that is replayed from a CUDA graph runs no hook and raises no version."""
        return not self._was_captured and all(
            optimizer in self._marks and not any(group.get("capturable") for group in optimizer.param_groups)
            for optimizer in self._optimizers()
        )

    def has_pending_gradients(self) -> bool:
        """Whether a backward pass has run since the last step. It looks at a sample, so that it is quick."""
        units = (value for value in self._state.values() if isinstance(value, fsdp2.Unit))
        return any(map(fsdp2.has_unreduced_gradients, units)) or any(
            self._marks[optimizer].has_accumulated(optimizer)
            if optimizer in self._marks
            else not optimizer.state and GradientMark(None, 0).has_accumulated(optimizer)
            for optimizer in self._optimizers()
        )

    def _optimizers(self) -> list[Optimizer]:
        return [unwrapped(value) for value in self._state.values() if isinstance(value, Optimizer)]

    def _before(self, _optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        self.steps += 1
        self._was_captured |= torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        self._before_step()

    def _after(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        self._marks[optimizer] = GradientMark.of(optimizer)
