"""What every restore into live objects does: plan, check, and after the bytes are there, run the objects' own code.

The two kinds differ in where the bytes land. An `InPlaceRestore` reads straight into the live tensors, so it needs no
room, and a failed read leaves them half written. An `AtomicRestore` first reads into copies, so a failure changes
nothing, and it needs room for all that it reads.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from ckpt_service.state import entries
from ckpt_service.state.restore_plan import RestorePlan


class BaseRestore:
    """Building it checks names and shapes. Until it is written, `abandon` leaves the state as it was."""

    def __init__(self, plan: RestorePlan, state: entries.State, only: Collection[str] | None) -> None:
        self._plan = plan
        with self._abandoning_on_error(), torch.no_grad():
            self._prepare, self._set_random_states = entries.plan_restore(plan, state, only)

    def abandon(self) -> None:
        """Give it up before anything is written."""
        while self._plan.undo:
            self._plan.undo.pop(0)()

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def _run_checks(self) -> None:
        """Call it once the probes have been read."""
        for check in self._plan.checks:
            check()
        self._plan.raise_problems()

    def _run_load_code(self) -> None:
        for label, function in self._plan.load_code:
            entries.run_load_code(label, function)

    def _run_finishers(self) -> None:
        for finish in self._plan.finishers:
            finish()
