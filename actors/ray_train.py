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
from ckpt_service.rank.checkpointer import Checkpointer
from ckpt_service.rank.handle import RankHandle
from ckpt_service.rank.hooks import Hooks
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
    if settings.read_only:
        return RankHandle.join(RayTransport(), settings, state, init_from).checkpointer()
    reporter = _Reporter(storage.storage_filesystem, path)
    rank = RankHandle.join(RayTransport(), settings, state, init_from, hooks=reporter)
    try:
        reporter.start(rank)
    except BaseException:
        rank.close(failing=True)
        raise
    return rank.checkpointer()


class _Reporter(Hooks):
    """Gives Ray Train a pointer to each checkpoint."""

    _rank: RankHandle

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem = filesystem
        self._pointers = f"{path}/{pointers.POINTERS}/"
        self._reported = Position(0, 0)

    def start(self, rank: RankHandle) -> None:
        """Report the checkpoints that Ray Train has missed."""
        self._rank = rank
        registered = self._registered()
        self._reported = max(registered, default=self._reported)
        if rank.is_first and registered:
            self._remove_passed_over(registered)
        rank.announce_commits()

    def on_commit(self, checkpoint: CheckpointInfo) -> None:
        """Report it, which is a barrier."""
        position = position_of(checkpoint.path)
        if position <= self._reported:
            return
        self._reported = position
        pointer = None
        if self._rank.is_first:
            name = checkpoint.path.rpartition("/")[2]
            pointer = ray.train.Checkpoint(self._pointers + name, self._filesystem)
        with random_states.preserved():
            ray.train.report(
                {"step": checkpoint.step, **checkpoint.metrics},
                pointer,
                checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
            )

    def before_close(self) -> None:
        self._rank.settle()
        self._rank.announce_commits()
        if self._rank.is_first and not self._rank.settings.keep.keeps_all:
            self._registered()  # by then Ray Train has deleted the pointers that it does not keep
            self._rank.retain()

    def _registered(self) -> set[Position]:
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
