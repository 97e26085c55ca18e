"""Deleting from a run: the checkpoints that are not retained, and what failed saves and earlier jobs have left.

The run's writer does it between saves. Anyone else may do it while a job is live, and claims no epoch for that.
"""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from ckpt_service.errors import CheckpointError
from ckpt_service.format import MANIFEST, Position
from ckpt_service.format.index import INDEX
from ckpt_service.options import Keep
from ckpt_service.storage.run import holds, litter, pins, pointers
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.run.marks import LAPSE_S, IntentMarker, IntentMarkers, Purpose
from ckpt_service.storage.run.retention import Selection
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.run.verify import verify, verify_and_mark
from ckpt_service.storage.run.writer import Writer, epoch_name
from ckpt_service.storage.stores import in_parallel

# Twice as long as a save may take with the default timeout_s.
ABANDONED_S = 1200.0
_TRIES = 20


@dataclass(frozen=True)
class Pruned:
    checkpoints: dict[Attempt, str]  # each with the reason
    abandoned: list[Attempt]
    unfinished: list[Attempt]  # left alone, since they may be in progress
    damaged: list[Attempt]  # left alone, since no rule deletes them


def prune(
    run: Run,
    keep: Keep,
    abandoned_s: float = ABANDONED_S,
    dry_run: bool = False,
    drop_branches: bool = False,
    verifies: bool = True,
) -> Pruned:
    """Prune from outside. An attempt is abandoned if its writer was replaced, or if it is older than `abandoned_s`.

    If its job was only slow, that save fails: it never commits without its data.
    """
    selection = Selection(run, keep, drop_branches)
    pruner = Pruner(run, selection, dry_run=dry_run)
    epoch = run.newest_epoch()

    def is_over(attempt: Attempt, file: str) -> bool:
        return attempt.position.epoch < epoch or (run.folder_of(attempt).age_s(file) or 0) >= abandoned_s

    def commit_s(attempt: Attempt) -> float:
        is_outrun = any(other.position.epoch > attempt.position.epoch for other in selection.manifests)
        if is_outrun:
            return 0.0
        return min(abandoned_s, LAPSE_S)

    with ExitStack() as stack:
        proven = None
        if verifies:
            proven = _prove_one(run, selection, stack, dry_run)
        # If none was read, nothing was to go. What a live job has replaced since is left to a later pruning.
        checkpoints = {}
        if proven or not (verifies and selection.last_good):
            checkpoints = pruner.withdraw(sparing=proven)
    abandoned, unfinished = pruner.sweep(is_over, commit_s)
    if not dry_run:
        run.heads.mend()
        litter.clear(run, selection.manifests)
    return Pruned(checkpoints, abandoned, unfinished, [item for item, info in selection.infos.items() if info.damaged])


def _prove_one(run: Run, selection: Selection, stack: ExitStack, dry_run: bool) -> Attempt | None:
    """Read every byte of the last good checkpoint, and hold it. If it is damaged, the one before is the last good one.

    The data of a run that has nothing to delete is not read.
    """
    tries_left = _TRIES
    while selection.without_bases(selection.surplus()) and (attempt := selection.last_good):
        folder = run.folder_of(attempt)
        if dry_run:
            is_damaged = bool(verify(folder, every_byte=True))
        else:
            stack.enter_context(holds.held(folder))
            is_damaged = bool(verify_and_mark(folder))
        if not is_damaged:
            return attempt
        if not holds.is_gone(folder):
            selection.damaged.add(attempt)
            continue
        selection.manifests.pop(attempt, None)
        tries_left -= 1
        if not tries_left:
            raise CheckpointError(f"the job on {run.folder.url} deletes its checkpoints before one can be read")
    return None


class Pruner:
    """Deletes, one pass at a time. `on_removed` is told the URL of each save that goes, and the reason."""

    def __init__(
        self,
        run: Run,
        selection: Selection,
        writer: Writer | None = None,
        on_removed: Callable[[str, str], None] = lambda *_: None,
        dry_run: bool = False,
    ) -> None:
        self._run = run
        self._selection = selection
        self._writer = writer
        self._on_removed = on_removed
        self._dry_run = dry_run
        if writer:
            self._markers = writer.markers
        else:
            self._markers = IntentMarkers(run, uuid.uuid4().hex)
        self._withdrawn: set[Attempt] = set()

    def withdraw(self, sparing: Attempt | None = None) -> dict[Attempt, str]:
        """Delete the manifests of what is not retained. That is quick, and ends their life as checkpoints."""
        surplus = self._selection.surplus()
        surplus = self._selection.without_bases({item: why for item, why in surplus.items() if item != sparing})
        if not surplus:
            return {}
        going: dict[Attempt, str] = {}
        if self._dry_run:
            return self._still_unwanted(surplus)
        self._markers.add(Purpose.DELETING, list(surplus))
        try:
            going = self._still_unwanted(surplus)
        finally:
            self._markers.remove(Purpose.DELETING, surplus.keys() - going.keys())
        # A base goes last, so that no checkpoint is left without it if this is cut short.
        for attempt, reason in sorted(going.items(), key=lambda item: not self._selection.manifests[item[0]].base):
            self._run.folder_of(attempt).delete([MANIFEST])
            self._selection.manifests.pop(attempt, None)
            self._withdrawn.add(attempt)
            self._on_removed(self._run.folder_of(attempt).url, reason)
        return going

    def sweep(
        self, is_over: Callable[[Attempt, str], bool], commit_s: Callable[[Attempt], float] = lambda _: LAPSE_S
    ) -> tuple[list[Attempt], list[Attempt]]:
        """Delete the data of what was withdrawn, the saves that will never commit, and spent marks.

        `is_over` is given an attempt with no manifest, and one of its files. `commit_s` says how long one that has its
        index is given to write its manifest. Returns the attempts that were abandoned, and those that were left.
        """
        run = self._run
        markers = self._markers
        for attempt in sorted(self._withdrawn):
            self._delete(attempt)
            markers.remove(Purpose.DELETING, [attempt])
            self._withdrawn.discard(attempt)
        withdrawn = markers.on(Purpose.DELETING)
        begun = [
            item for item in run.attempts() if item not in self._selection.manifests and not run.is_committed(item)
        ]
        files = dict(zip(begun, in_parallel(run.files_of, begun), strict=True))
        old = [item for item in begun if files[item] and (item in withdrawn or is_over(item, files[item][0]))]
        # A writer needs no mark: every earlier one finds its claim before it commits.
        if self._dry_run or self._writer:
            marked = []
        else:
            marked = old
        markers.add(Purpose.ABANDONING, marked)
        idle = [item for item in old if item in withdrawn or not self._is_committing(item, commit_s(item))]
        abandoned = [item for item in idle if not run.is_committed(item)]
        markers.remove(Purpose.ABANDONING, set(marked) - (set(abandoned) - withdrawn))
        if not self._dry_run:
            for attempt in abandoned:
                self._delete(attempt)
                if not self._writer and run.is_committed(attempt):
                    run.folder_of(attempt).delete([MANIFEST])  # its writer was only slow, and does not acknowledge it
                    run.folder.store.remove_empty(run.folder_of(attempt).path)
                why = "its save never finished"
                if attempt in withdrawn:
                    why = "its deletion was cut short"
                self._on_removed(run.folder_of(attempt).url, why)
            for attempt in [item for item in begun if not files[item] and self._writer and is_over(item, "")]:
                run.folder.store.remove_empty(run.folder_of(attempt).path)
            markers.clear([marker for marker in markers.all() if self._is_spent(marker)])
            litter.clear(run)
        return abandoned, [item for item in begun if files[item] and item not in abandoned]

    def drop_old_records(self) -> None:
        """Delete the heads and the claims that nothing depends on. Only the writer may."""
        run = self._run
        writer = self._writer
        assert writer is not None
        attempts = run.attempts()
        newest = next((item.position for item in reversed(attempts) if run.is_committed(item)), Position(0, 0))
        heads = Ancestry(run, attempts).spent_heads(newest)
        # Newest first, so that no claim is left that names a missing one.
        claims = [epoch for epoch in reversed(run.claimed_epochs()) if epoch < writer.claim.epoch]
        if heads or claims:
            writer.check()
        for position in heads:
            run.heads.remove(position)
        if not writer.claim.previous:
            for epoch in claims:
                run.epochs.delete([epoch_name(epoch)])

    def _still_unwanted(self, surplus: dict[Attempt, str]) -> dict[Attempt, str]:
        """Look again at checkpoints that have been marked, and return those that may go."""
        if self._writer:
            # A successor that has claimed by now stops us, and one that has not will see the marks.
            self._writer.check()
            in_use = self._markers.held(Purpose.READING) | pins.attempts(self._run)
            if in_use.isdisjoint(surplus):
                return surplus
            return self._selection.without_bases({item: why for item, why in surplus.items() if item not in in_use})
        # In this order: a restore records its head before it takes its mark away.
        in_use = self._markers.held(Purpose.RESTORING, Purpose.READING)
        again = self._selection.surplus().keys() - in_use
        return self._selection.without_bases({item: reason for item, reason in surplus.items() if item in again})

    def _delete(self, attempt: Attempt) -> None:
        if self._writer:
            self._writer.check()
        pointers.remove(self._run, attempt)
        self._run.delete_files(attempt)

    def _is_committing(self, attempt: Attempt, commit_s: float) -> bool:
        age_s = self._run.folder_of(attempt).age_s(INDEX)
        return age_s is not None and age_s < commit_s

    def _is_spent(self, marker: IntentMarker) -> bool:
        run = self._run
        markers = self._markers
        if marker.purpose is Purpose.ABANDONING:
            # A writer that holds the epoch must find the mark if it gets as far as the commit.
            return marker.attempt.position.epoch < run.newest_epoch()
        if marker.purpose in (Purpose.READING, Purpose.RESTORING):
            return markers.has_lapsed(marker)
        if marker.purpose is Purpose.DAMAGED:
            return not (run.is_committed(marker.attempt) or run.files_of(marker.attempt))
        if run.is_committed(marker.attempt):
            return markers.has_lapsed(marker)
        return not run.files_of(marker.attempt)
