"""A Checkpointer inside a Ray Train loop, which tells Ray Train of each commit."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray.train
from ray.train import CheckpointConsistencyMode, CheckpointUploadMode

from ckpt_service.actors.runtime import internals
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.arrow_paths import ARROW_OPTION, as_url
from ckpt_service.errors import CheckpointError
from ckpt_service.format import Position
from ckpt_service.options import Keep
from ckpt_service.protocol import Settings
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.rank.checkpointer import Checkpointer, as_checkpointer
from ckpt_service.rank.rank import Hooks, Rank
from ckpt_service.results import CheckpointInfo
from ckpt_service.state import random_states
from ckpt_service.state.entries import State
from ckpt_service.storage.run import RUN_FOLDER, Run, pointers, position_of

log = logging.getLogger("ckpt_service")


def checkpointer(state: State, **options: Any) -> Checkpointer:
    """Build a Checkpointer for `state`, on every worker of a TorchTrainer. `options` are those of `Checkpointer`.

    The run is the folder `ckpt-service` in the experiment's. Ray Train is given a small pointer to each checkpoint,
    with its metrics and step, at a boundary after the commit or else at the close.
    """
    try:
        storage = ray.train.get_context().get_storage()
        num_to_keep = internals.ray_train_num_to_keep()
    except (RuntimeError, NotImplementedError) as error:
        raise CheckpointError(f"this is no worker of a Ray Train V2 trainer, so use Checkpointer: {error}") from None
    path = f"{storage.experiment_fs_path}/{RUN_FOLDER}"
    url, found = as_url(storage.storage_filesystem, path)
    init_from = options.pop("init_from", None)
    if options.pop("process_group", None) is not None:
        raise CheckpointError("a report to Ray Train needs every worker, so this takes no process_group")
    options["storage_options"] = found | dict(options.get("storage_options") or {})
    settings = Settings.of(url, **options)
    if num_to_keep and settings.keep.keeps_all:
        settings = replace(settings, keep=Keep(last=1))  # and whatever has a pointer
    elif not num_to_keep and not settings.keep.keeps_all and ray.train.get_context().get_world_rank() == 0:
        log.warning(
            "keep removes nothing while Ray Train holds every checkpoint: set CheckpointConfig(num_to_keep=...)"
        )
    if ARROW_OPTION in found and ray.train.get_context().get_world_rank() == 0:
        log.warning(
            "%s is reached through pyarrow, which has no atomic create, so two jobs that start on it at the same "
            "moment are not kept apart. For GCS install gcsfs, and for Azure adlfs",
            settings.location.url,
        )
    # Ray Train would take a loop that stops for one that has finished. It restarts the job when a node goes.
    settings = replace(settings, stops_on_preemption=False, announces_commits=True, writes_pointers=True)
    rank = Rank.join(RayTransport(), settings, state, init_from)
    try:
        if not settings.read_only:
            rank.hooks = _Reporter(rank, storage.storage_filesystem, path)
    except BaseException:
        rank.close(failing=True)
        raise
    return as_checkpointer(rank)


class _Reporter(Hooks):
    """Gives Ray Train a pointer to each checkpoint, starting with those that it has missed."""

    def __init__(self, rank: Rank, filesystem: Any, path: str) -> None:
        self._rank = rank
        self._session = rank.session
        self._filesystem = filesystem
        self._path = path
        self._settings = rank.session.settings
        self._reported = max(registered := self._registered(), default=Position(0, 0))
        if self._session.rank == 0 and registered:
            # Pointers that Ray Train has passed over would keep their checkpoints for good.
            run = Run(self._settings.location.open(self._settings.timeout_s))
            for attempt in pointers.attempts(run):
                if attempt.position < self._reported and attempt.position not in registered:
                    with suppress(CheckpointError):
                        pointers.remove(run, attempt)
        self._report_the_rest()

    def on_commit(self, checkpoint: CheckpointInfo) -> None:
        """Report it, which is a barrier."""
        if position_of(checkpoint.path) <= self._reported:
            return
        self._reported, name = position_of(checkpoint.path), checkpoint.path.rpartition("/")[2]
        pointer = ray.train.Checkpoint(f"{self._path}/{pointers.POINTERS}/{name}", self._filesystem)
        with self._rank.saver.blocked_time.running(), random_states.preserved():
            ray.train.report(
                {"step": checkpoint.step, **checkpoint.metrics},
                pointer if self._session.rank == 0 else None,
                checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
            )

    def before_close(self) -> None:
        self._rank.saver.settle()
        self._report_the_rest()
        if self._session.rank == 0 and not self._settings.keep.keeps_all:
            self._registered()  # by then Ray Train has deleted the pointers that it does not keep
            self._session.coordinator.call(Coordinator.retain)

    def _registered(self) -> set[Position]:
        reports = ray.train.get_all_reported_checkpoints(CheckpointConsistencyMode.COMMITTED, self._settings.timeout_s)
        paths = [report.checkpoint.path for report in reports]
        return {position_of(path) for path in paths if path.startswith(f"{self._path}/{pointers.POINTERS}/")}

    def _report_the_rest(self) -> None:
        for checkpoint in self._session.coordinator.call(Coordinator.pointed, self._session.caller):
            self.on_commit(checkpoint)
