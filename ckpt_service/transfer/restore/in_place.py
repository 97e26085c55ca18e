"""One rank's restore from one checkpoint, in the three phases that the ranks agree on."""

from collections.abc import Collection

import torch

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Saved
from ckpt_service.source import Source
from ckpt_service.state import entries
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.transfer.restore.base import BaseRestore
from ckpt_service.transfer.restore.links import Links
from ckpt_service.transfer.restore.sharing import ReadBatch

# If modules have load code, up to this much of their tensors is kept aside, to be put back if that code raises.
UNDO_BYTES = 256 << 20


class InPlaceRestore(BaseRestore):
    """Restores one rank. Building it checks names and shapes, and `check` what has to be read to be known.

    Neither writes to the state. `batches` are the reads that the next of `check` and `write` makes.
    """

    # Optimizer state that was made in inference mode could never be trained with.
    @torch.inference_mode(False)
    def __init__(
        self,
        saved: Saved,
        state: entries.State,
        source: Source,
        rank: int,
        world_size: int,
        buffers: str | None = None,
        skipped: Collection[str] = (),
    ) -> None:
        plan = RestorePlan(
            saved, rank, world_size, source.strict, buffers, skipped, source.resize, source.hyperparameters
        )
        super().__init__(plan, state, source.only)
        self.leftovers = plan.leftovers
        with self._abandoning_on_error(), torch.no_grad():
            self.batches = [ReadBatch(saved, plan.probes, "probes")]

    @torch.inference_mode(False)
    @torch.no_grad()
    def check(self, links: Links) -> None:
        """If this raises, call `abandon`."""
        plan = self._plan
        self.batches.pop().run(links)
        self._run_checks()
        plan.probes.clear()
        plan.checks.clear()
        self.written = {read.name for read in plan.reads}
        self._before_load_code = []
        if plan.load_code:
            self._before_load_code = plan.reads[: plan.module_reads]
        self.batches = [
            ReadBatch(plan.saved, self._before_load_code, "before the load code"),
            ReadBatch(plan.saved, plan.reads[len(self._before_load_code) :], "the rest"),
        ]

    @property
    def notes(self) -> list[str]:
        return self._plan.notes

    @torch.inference_mode(False)
    def write(self, links: Links) -> None:
        with torch.no_grad():
            first, rest = self.batches
            self._prepare()
            self._load_modules(first, links)
            rest.run(links)
            self._run_finishers()

    def conclude(self) -> None:
        """Set the random states, once all ranks have written."""
        if self._set_random_states:
            self._set_random_states()

    def _load_modules(self, first: ReadBatch, links: Links) -> None:
        tensors = [read.shard.tensor for read in self._before_load_code]
        is_small = sum(tensor.nbytes for tensor in tensors) <= UNDO_BYTES
        kept = [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors if is_small]
        first.run(links)
        try:
            self._run_load_code()
        except CheckpointError:
            for tensor, values in kept:
                tensor.copy_(values)
            raise
