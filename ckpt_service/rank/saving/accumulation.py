"""Keeping saves out of a window of gradient accumulation. No checkpoint has gradients, so its resume would be wrong."""

import logging

from ckpt_service.rank.control.boundaries import Boundaries
from ckpt_service.rank.saving.optimizer_watch import OptimizerWatch

log = logging.getLogger("ckpt_service")

# A loop that has gradients at each of so many boundaries, or through so many optimizer steps, always has some.
MAX_BOUNDARIES = 1024
MAX_UPDATES = 16


class Accumulation:
    """One rank's view. The coordinator postpones a save if any rank is inside a window."""

    def __init__(self, watch: OptimizerWatch, boundaries: Boundaries, warns: bool) -> None:
        self._watch = watch
        self._boundaries = boundaries
        self._warns = warns
        self._began = 0, 0  # the counts of boundaries and of optimizer steps when the waiting save fell due
        self._step: int | None = None  # at which it was last asked
        self._waits = True

    def is_open(self, step: int, was_postponed: bool) -> bool:
        """Say whether a save should wait. If it `was_postponed`, it has been waiting since an earlier boundary."""
        count = self._boundaries.count
        updates = self._watch.steps
        is_idle = was_postponed and step == self._step  # so the window will not end
        self._step = step
        if not was_postponed:
            self._began = count, updates
        if count - self._began[0] >= MAX_BOUNDARIES or updates - self._began[1] >= MAX_UPDATES:
            self._waits = False
        if self._waits and not is_idle:
            return self._is_pending()
        self.warn_if_open(step)
        return False

    def warn_if_open(self, step: int) -> None:
        """Warn, once, of a save that does not wait."""
        if self._warns and self._is_pending():
            self._warns = False
            log.warning(
                "step %d is saved inside a window of gradient accumulation. Gradients are not saved, so a resume "
                "from it would not be exact: save only after optimizer.step()",
                step,
            )

    def _is_pending(self) -> bool:
        return self._watch.has_pending_gradients(since=self._boundaries.previous_at)
