"""Which checkpoint a job's incremental saves inherit from, and when another takes its place.

A base is whole, and the ranks of the present generation have written it or read it in full. It is safe from Keep and
from prune with no mark: for as long as a save may name it, it is the run's latest good checkpoint or that one's
base. So a save that has diverged is never a base.
"""

import asyncio
from collections.abc import Sequence

from ckpt_service.format import Manifest
from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.reporting.journal import Journal
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.messages.saving import Receipt

# Below this, nothing is worth a hint.
_HINT_BYTES = 64 << 10


class Bases:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._is_on = settings.incremental
        self._journal = journal
        self._current: TierSave | None = None  # it may still be on its way to storage
        self._last_begun: TierSave | None = None
        self._has_hinted = False

    def on_begin(self, save: TierSave) -> None:
        """Give a save its base. If there is none, this one will be it."""
        self._last_begun = save
        if self._current and self._current.generation == save.generation:
            save.base = self._current
        elif self._is_on and save.keepers and not save.judgement.diverged:
            self._current = save
        else:
            self._current = None

    def on_restore(self, base: TierSave | None) -> None:
        """Start anew, from a base that the restore has read or from none."""
        self._current = base

    async def before_commit(self, save: TierSave, manifest: Manifest, others: Sequence[TierSave]) -> None:
        """Make the next save whole, or this one the base, if too much has changed. Then wait until it may commit."""
        is_newer = self._current is not None and self._current.attempt < save.attempt and not manifest.diverged
        if manifest.base:
            if is_newer and manifest.nbytes > manifest.base.nbytes:
                self._current = None
            return
        if is_newer:
            # A later save that names the old base would become the latest, and leave this one with nothing to keep it.
            if save is self._last_begun and save.keepers:
                self._current = save
            else:
                self._current = None
        save.leave_base()
        older = [other for other in others if other.base and other.base.attempt < save.attempt]
        await asyncio.gather(*(other.has_left_base.wait() for other in older))

    def on_settled(self, save: TierSave, has_lost_base: bool) -> None:
        if (save.manifest is None and self._current is save) or (has_lost_base and self._current is save.base):
            self._current = None
        save.leave_base()
        if save.manifest and not (self._is_on or self._has_hinted):
            self._hint(save, save.manifest.nbytes)

    def _hint(self, save: TierSave, nbytes: int) -> None:
        unchanged = sum(report.unchanged_bytes for report in save.reports.values() if isinstance(report, Receipt))
        if unchanged > max(nbytes / 2, _HINT_BYTES):
            self._has_hinted = True
            self._journal.warn(
                f"{100 * unchanged // nbytes}% of the {nbytes / 1e6:.1f} MB saved at step {save.request.step} had not "
                "changed since the save before. With incremental=True it would be stored only once"
            )
