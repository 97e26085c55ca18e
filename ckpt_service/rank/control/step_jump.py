"""Catching a loop that goes on with its old count of steps after a restore inside `step`."""

from typing import NamedTuple

from ckpt_service.errors import CheckpointError


class StepJump(NamedTuple):
    """A restore has taken the state from the step `before` to the step `after`, in a loop that counts by `stride`."""

    before: int
    after: int
    stride: int

    def require_followed(self, step: int) -> None:
        """Raise if `step`, the first other than `after` that the loop gives, follows from the old count."""
        if step == self.after + self.stride:
            return
        from_old = abs(step - self.before - self.stride)
        from_new = abs(step - self.after - self.stride)
        if step == self.before or from_old < from_new:
            raise CheckpointError(
                f"step() took the state from step {self.before} to step {self.after}, but the loop has gone "
                f"on to {step}. Count from what step() returns, as in step = ckpt.step(step + 1)"
            )
