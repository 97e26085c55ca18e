"""One rank's restore from one checkpoint, in the two phases that the ranks agree on."""

from collections.abc import Collection

import torch

from ckpt_service.format import Saved
from ckpt_service.state import entries
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.plan import plan_fetches


class Restoration:
    """Restores one rank. Building it checks names, shapes and coverage, and changes nothing in the state."""

    # Optimizer state that was made in inference mode could never be trained with.
    @torch.inference_mode(False)
    def __init__(
        self, saved: Saved, state: entries.State, only: Collection[str] | None, strict: bool, rank: int, world_size: int
    ) -> None:
        self._plan = plan = RestorePlan(saved, rank, world_size, strict)
        with torch.no_grad():
            self._prepare, self._set_random_states = entries.plan_restore(plan, state, only)
            run_fetches(plan_fetches(saved, plan.probes))
            for check in plan.checks:
                check()
            plan.raise_problems()
            plan.probes.clear()
            plan.checks.clear()
            self._fetches = plan_fetches(saved, plan.reads)
        self.notes = plan.notes
        self.written = {read.name for read in plan.reads}

    @torch.inference_mode(False)
    def write(self) -> None:
        with torch.no_grad():
            self._prepare()
            run_fetches(self._fetches)
            for finish in self._plan.finishers:
                finish()

    def conclude(self) -> None:
        """Set the random states, once all ranks have written."""
        if self._set_random_states:
            self._set_random_states()
