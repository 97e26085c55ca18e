"""One rank's restore from one checkpoint, in the two phases that the ranks agree on."""

from collections.abc import Collection

import torch

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Saved
from ckpt_service.state import entries
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.plan import plan_fetches

# If modules have load code, up to this much of their tensors is kept aside, to be put back if that code raises.
UNDO_BYTES = 256 << 20


class Restoration:
    """Restores one rank. Building it checks names, shapes and coverage, and writes nothing to the state."""

    # Optimizer state that was made in inference mode could never be trained with.
    @torch.inference_mode(False)
    def __init__(
        self,
        saved: Saved,
        state: entries.State,
        only: Collection[str] | None,
        strict: bool,
        rank: int,
        world_size: int,
        buffers: str | None = None,
    ) -> None:
        self._plan = plan = RestorePlan(saved, rank, world_size, strict, buffers)
        try:
            self._work_out(state, only)
        except BaseException:
            self.abandon()
            raise
        self.leftovers = plan.leftovers
        self.written = {read.name for read in plan.reads}

    def abandon(self) -> None:
        """Give it up before anything is written."""
        while self._plan.undo:
            self._plan.undo.pop(0)()

    @property
    def notes(self) -> list[str]:
        return self._plan.notes

    @torch.inference_mode(False)
    def write(self) -> None:
        with torch.no_grad():
            self._prepare()
            self._run_load_code()
            run_fetches(self._fetches)
            for finish in self._plan.finishers:
                finish()

    def conclude(self) -> None:
        """Set the random states, once all ranks have written."""
        if self._set_random_states:
            self._set_random_states()

    @torch.no_grad()
    def _work_out(self, state: entries.State, only: Collection[str] | None) -> None:
        plan, saved = self._plan, self._plan.saved
        self._prepare, self._set_random_states = entries.plan_restore(plan, state, only)
        run_fetches(plan_fetches(saved, plan.probes))
        for check in plan.checks:
            check()
        plan.raise_problems()
        plan.probes.clear()
        plan.checks.clear()
        self._first = plan.reads[: plan.module_reads if plan.load_code else 0]
        self._first_fetches = plan_fetches(saved, self._first)
        self._fetches = plan_fetches(saved, plan.reads[len(self._first) :])

    def _run_load_code(self) -> None:
        tensors = [read.shard.tensor for read in self._first]
        is_small = sum(tensor.nbytes for tensor in tensors) <= UNDO_BYTES
        kept = [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors if is_small]
        run_fetches(self._first_fetches)
        try:
            for label, function in self._plan.load_code:
                entries.run_load_code(label, function)
        except CheckpointError:
            for tensor, values in kept:
                tensor.copy_(values)
            raise
