"""Telling Ray Train of each commit."""

from contextlib import suppress
from typing import Any

import ray.train
from ray.train import CheckpointConsistencyMode, CheckpointUploadMode

from ckpt_service.actors.data.listing import require_listed
from ckpt_service.actors.ray_train.validation import Validation, prune_after_validations, validation_of
from ckpt_service.actors.runtime import internals
from ckpt_service.errors import CheckpointError
from ckpt_service.format import Position
from ckpt_service.rank.handle import RankHandle
from ckpt_service.rank.hooks import Hooks
from ckpt_service.results import CheckpointInfo
from ckpt_service.state import random_states
from ckpt_service.state.entries import State
from ckpt_service.storage.run import Run, pointers, position_of


class TrainReporter(Hooks):
    """Gives Ray Train a pointer to each checkpoint."""

    _rank: RankHandle

    def __init__(self, filesystem: Any, path: str, state: State, validation: Validation) -> None:
        self._state = state
        _, self._shards = internals.ray_train_datasets()  # which gains those that the loop asks for later
        self._filesystem = filesystem
        self._pointers = f"{path}/{pointers.POINTERS}/"
        self._validation = validation
        self._reported = Position(0, 0)

    def start(self, rank: RankHandle) -> None:
        """Report the checkpoints that Ray Train has missed."""
        self._rank = rank
        registered = self._registered()
        self._reported = max(registered, default=self._reported)
        if rank.is_first and registered:
            self._remove_passed_over(registered)
        if rank.is_first and self._validation and not rank.settings.keep.keeps_all:
            prune_after_validations(rank.settings)
        rank.announce_commits()

    def check_state(self) -> None:
        require_listed(self._shards, self._state)

    def on_commit(self, checkpoint: CheckpointInfo) -> None:
        """Report it, which is a barrier."""
        position = position_of(checkpoint.path)
        if position <= self._reported:
            return
        self._reported = position
        pointer = None
        validation: Any = False
        with random_states.preserved():
            if self._rank.is_first:
                name = checkpoint.path.rpartition("/")[2]
                pointer = ray.train.Checkpoint(self._pointers + name, self._filesystem)
                validation = validation_of(checkpoint, self._validation)
            ray.train.report(
                {"step": checkpoint.step, **checkpoint.metrics},
                pointer,
                checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
                validation=validation,
            )

    def before_close(self) -> None:
        self._rank.settle()
        self._rank.announce_commits()
        if self._rank.is_first and not self._rank.settings.keep.keeps_all:
            self._registered()  # by then Ray Train has deleted the pointers that it does not keep
            self._rank.retain()

    def _registered(self) -> set[Position]:
        """Find the checkpoints that Ray Train holds, which include all that are yet to be validated."""
        timeout_s = self._rank.settings.timeout_s
        reports = ray.train.get_all_reported_checkpoints(CheckpointConsistencyMode.COMMITTED, timeout_s)
        paths = [report.checkpoint.path for report in reports]
        return {position_of(path) for path in paths if path.startswith(self._pointers)}

    def _remove_passed_over(self, registered: set[Position]) -> None:
        """Remove the pointers that Ray Train has passed over, which would keep their checkpoints for good."""
        settings = self._rank.settings
        run = Run(settings.location.open(settings.timeout_s))
        for attempt in pointers.attempts(run):
            if attempt.position < self._reported and attempt.position not in registered:
                with suppress(CheckpointError):
                    pointers.remove(run, attempt)
