"""One rank's restore from one checkpoint, in the three phases that the ranks agree on."""

from collections.abc import Collection

import torch

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Saved
from ckpt_service.state import entries
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.transfer.restore.links import Links
from ckpt_service.transfer.restore.sharing import Reading

# If modules have load code, up to this much of their tensors is kept aside, to be put back if that code raises.
UNDO_BYTES = 256 << 20


class Restoration:
    """Restores one rank. Building it checks names and shapes, and `check` what has to be read to be known.

    Neither writes to the state. `readings` are those that the next of `check` and `write` makes.
    """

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
        plan = RestorePlan(saved, rank, world_size, strict, buffers)
        self._plan = plan
        self.leftovers = plan.leftovers
        try:
            with torch.no_grad():
                self._prepare, self._set_random_states = entries.plan_restore(plan, state, only)
                self.readings = [Reading(saved, plan.probes, "probes")]
        except BaseException:
            self.abandon()
            raise

    @torch.inference_mode(False)
    @torch.no_grad()
    def check(self, links: Links) -> None:
        """If this raises, call `abandon`."""
        plan = self._plan
        self.readings.pop().run(links)
        for check in plan.checks:
            check()
        plan.raise_problems()
        plan.probes.clear()
        plan.checks.clear()
        self.written = {read.name for read in plan.reads}
        self._first = plan.reads[: plan.module_reads if plan.load_code else 0]
        self.readings = [
            Reading(plan.saved, self._first, "before the load code"),
            Reading(plan.saved, plan.reads[len(self._first) :], "the rest"),
        ]

    def abandon(self) -> None:
        """Give it up before anything is written."""
        while self._plan.undo:
            self._plan.undo.pop(0)()

    @property
    def notes(self) -> list[str]:
        return self._plan.notes

    @torch.inference_mode(False)
    def write(self, links: Links) -> None:
        with torch.no_grad():
            first, rest = self.readings
            self._prepare()
            self._run_load_code(first, links)
            rest.run(links)
            for finish in self._plan.finishers:
                finish()

    def conclude(self) -> None:
        """Set the random states, once all ranks have written."""
        if self._set_random_states:
            self._set_random_states()

    def _run_load_code(self, first: Reading, links: Links) -> None:
        tensors = [read.shard.tensor for read in self._first]
        is_small = sum(tensor.nbytes for tensor in tensors) <= UNDO_BYTES
        kept = [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors if is_small]
        first.run(links)
        try:
            for label, function in self._plan.load_code:
                entries.run_load_code(label, function)
        except CheckpointError:
            for tensor, values in kept:
                tensor.copy_(values)
            raise
