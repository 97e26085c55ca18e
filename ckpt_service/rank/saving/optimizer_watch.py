"""Watching the training loop's optimizer steps from outside."""

import inspect
import time
import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckpt_service.format.values import refusal
from ckpt_service.state.containers import Members, State
from ckpt_service.state.deepspeed.kinds import is_engine, stepper_of
from ckpt_service.state.deepspeed.transient import is_accumulating
from ckpt_service.state.gradients import GradientMark, is_stepped_by
from ckpt_service.state.optimizers.views import family, has_copies_of, inner_optimizers, real_of, unwrapped
from ckpt_service.state.parts import components_of, optimizers_of
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.sharding import fsdp2

_NO_MARK = GradientMark(None, 0)


class OptimizerWatch:
    """Calls `before_step` before the step of any optimizer, since one that is not listed may train the same tensors."""

    def __init__(self, state: State, before_step: Callable[[], None]) -> None:
        self._state = state
        self._before_step = before_step
        self._marks: WeakKeyDictionary[Optimizer, GradientMark] = WeakKeyDictionary()
        self._stepped_at: WeakKeyDictionary[Optimizer, float] = WeakKeyDictionary()
        self.update_s = 0.0  # between an optimizer's last two steps
        self._was_captured = False
        # Those that an optimizer's step has stepped, and that are not among its attributes.
        self._hidden: WeakKeyDictionary[Optimizer, weakref.ref[Optimizer]] = WeakKeyDictionary()
        # A DeepSpeed engine steps its optimizer once for each group. These are the engine, and its count at the last.
        self._engines: WeakKeyDictionary[Optimizer, weakref.ref[Any]] = WeakKeyDictionary()
        self._engine_steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self.steps = 0
        self._steps_when_asked = 0
        self._hooks = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def sees_every_step(self) -> bool:
        """Say whether the hook has run since this was last asked, and no CUDA graph seems to step without it."""
        has_run = self.steps > self._steps_when_asked
        self._steps_when_asked = self.steps
        return (
            has_run
            and not self._was_captured
            and all(
                optimizer in self._stepped_at and not any(group.get("capturable") for group in optimizer.param_groups)
                for optimizer in self._optimizers()
            )
        )

    def has_pending_gradients(self, since: float) -> bool:
        """Whether a backward pass has run since the last step. It looks at a sample, so that it is quick.

        One optimizer's backward pass may leave gradients for another, as a generator's does for its critic. So of those
        that have stepped `since` that time of the monotonic clock, only the last counts. Of those that share a
        parameter, as an average of the weights does with what trains them, the last to have stepped counts too.
        """
        values = self._values()
        units = (value for value in values if isinstance(value, fsdp2.Unit))
        if any(map(fsdp2.has_unreduced_gradients, units)) or any(map(is_accumulating, filter(is_engine, values))):
            return True
        stepped_at = {one: self._stepped_at.get(one, 0.0) for one in self._optimizers() if one not in self._engines}
        last_at = max(stepped_at.values(), default=0.0)
        return any(
            self._marks.get(one, _NO_MARK).has_accumulated(one)
            and not is_stepped_by((other for other, other_at in stepped_at.items() if other_at > at), one)
            for one, at in stepped_at.items()
            if not since < at < last_at
        )

    def mark_gradients(self) -> None:
        """Take the gradients of optimizers that have stepped before this job for used, as at a start or a restore."""
        self._engine_steps.clear()
        self._marks.update({one: GradientMark.of(one) for one in self._optimizers() if one.state})

    def check_reach(self) -> None:
        """Raise if a listed optimizer trains through another whose state no save would hold."""
        if not self._hidden:
            return
        listed = self._keys_by_optimizer()
        for inner, reference in list(self._hidden.items()):
            outer = reference()
            if outer is None or id(outer) not in listed or id(inner) in listed:
                continue
            if not has_copies_of(inner, outer.state_dict()):
                raise refusal(
                    (listed[id(outer)],),
                    f"its step() calls that of a {type(inner).__name__} whose state is out of reach, since that is "
                    "neither an attribute of it nor in its state dict. List that optimizer in the state too",
                )

    def _keys_by_optimizer(self) -> dict[int, str]:
        """Give the state key of each listed optimizer and of those inside it, by its id."""
        keys: dict[int, str] = {}
        for key, value in Members(self._state).items():
            if isinstance(value, PerRank):
                value = value.value
            for optimizer in optimizers_of(value):
                keys |= {id(one): key for one in family(optimizer)}
        return keys

    def _optimizers(self) -> list[Optimizer]:
        """List those that do the stepping, and not the wrappers around them."""
        values = self._values()
        steppers = {stepper_of(one): weakref.ref(one) for one in filter(is_engine, values)}
        steppers.pop(None, None)
        self._engines.update(steppers)
        listed = [real_of(value) for value in values if isinstance(value, Optimizer)]
        found = (one for value in listed for one in family(unwrapped(value)))
        return [one for one in found if not inner_optimizers(one)]

    def _values(self) -> list[Any]:
        return [part.value for value in Members(self._state).values() for part in components_of(value)]

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        if self._is_within_step(optimizer):
            return None
        self.steps += 1
        if optimizer not in self._stepped_at:
            outer = _stepping_around(optimizer)
            if outer and optimizer not in family(outer):
                self._hidden[optimizer] = weakref.ref(outer)
        self._was_captured |= torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        closure = kwargs.get("closure")
        if not closure and len(args) == 2:
            closure = args[1]
        # Torch's own optimizers write nothing until the closure, which holds the forward and backward pass, has run.
        if not (callable(closure) and inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")):
            self._before_step()
            return None
        before_step = torch.compiler.disable(self._before_step)

        def closure_and_fence() -> Any:
            loss = closure()
            before_step()
            return loss

        return args[:1], kwargs | {"closure": closure_and_fence}

    def _is_within_step(self, optimizer: Optimizer) -> bool:
        """Whether its engine has called it already in this step."""
        count = self._count_of_engine(optimizer)
        return count is not None and count == self._engine_steps.get(optimizer)

    def _count_of_engine(self, optimizer: Optimizer) -> int | None:
        reference = self._engines.get(optimizer)
        if reference is None or (engine := reference()) is None:
            return None
        return int(engine.global_steps)

    def _after(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if self._is_within_step(optimizer):
            return
        if (count := self._count_of_engine(optimizer)) is not None:
            self._engine_steps[optimizer] = count
        at = time.monotonic()
        self.update_s = at - self._stepped_at.get(optimizer, at)
        self._stepped_at[optimizer] = at
        self._marks[optimizer] = GradientMark.of(optimizer)


def _stepping_around(optimizer: Optimizer) -> Optimizer | None:
    """Find another optimizer whose `step` is on this thread's stack. A wrapper's own step may run no hooks."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        owner = None
        if code.co_name == "step" and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
        if isinstance(owner, Optimizer) and owner is not optimizer:
            return owner
    return None
