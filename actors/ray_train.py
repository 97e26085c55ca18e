"""A Checkpointer inside a Ray Train loop, which tells Ray Train of each commit."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray.train
from ray.train import CheckpointConsistencyMode, CheckpointUploadMode

from ckpt_service.actors import internals
from ckpt_service.actors.checkpointer import Checkpointer
from ckpt_service.arrow_paths import as_url
from ckpt_service.errors import CheckpointError
from ckpt_service.format.manifest import Position
from ckpt_service.options import Keep, SourceLike
from ckpt_service.protocol.messages import Order
from ckpt_service.protocol.settings import Launcher, Settings
from ckpt_service.results import CheckpointInfo
from ckpt_service.state import random_states
from ckpt_service.state.entries import State
from ckpt_service.storage import pointers
from ckpt_service.storage.run import Run, position_of

log = logging.getLogger("ckpt_service")

RUN_FOLDER = "ckpt-service"


def checkpointer(state: State, **options: Any) -> Checkpointer:
    """Call on every worker of a TorchTrainer. `options` are those of `Checkpointer`.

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
    options["storage_options"] = found | dict(options.get("storage_options") or {})
    settings = Settings.of(url, **options)
    if num_to_keep and settings.keep.keeps_all:
        settings = replace(settings, keep=Keep(last=1))  # and whatever has a pointer
    elif not num_to_keep and not settings.keep.keeps_all and ray.train.get_context().get_world_rank() == 0:
        log.warning(
            "keep removes nothing while Ray Train holds every checkpoint: set CheckpointConfig(num_to_keep=...)"
        )
    settings = replace(settings, launcher=Launcher.RAY_TRAIN)
    return _ReportingCheckpointer(settings, state, init_from, storage.storage_filesystem, path)


class _ReportingCheckpointer(Checkpointer):
    def __init__(
        self, settings: Settings, state: State, init_from: SourceLike | None, filesystem: Any, path: str
    ) -> None:
        self._filesystem, self._path = filesystem, path
        self._open(settings, state, init_from)
        try:
            registered = self._registered()
            self._reported = max(registered, default=Position(0, 0))
            if not settings.read_only:
                self._drop_forgotten(registered)
                self._report_the_rest()
        except BaseException:
            self._close(failing=True)
            raise

    def _obey(self, order: Order) -> None:
        super()._obey(order)
        if order.checkpoint:
            self._report(order.checkpoint)

    def _before_closing(self) -> None:
        super()._before_closing()
        if not self._session.settings.read_only:
            self._saver.settle()
            self._report_the_rest()
            if self._session.rank == 0 and not self._session.settings.keep.keeps_all:
                self._registered()  # by then Ray Train has deleted the pointers that it does not keep
                self._session.coordinator.call("retain")

    def _registered(self) -> set[Position]:
        reports = ray.train.get_all_reported_checkpoints(
            CheckpointConsistencyMode.COMMITTED, self._session.settings.timeout_s
        )
        paths = [report.checkpoint.path for report in reports]
        return {position_of(path) for path in paths if path.startswith(f"{self._path}/{pointers.POINTERS}/")}

    def _drop_forgotten(self, registered: set[Position]) -> None:
        """Pointers that Ray Train has passed over would keep their checkpoints for good."""
        if self._session.rank == 0 and registered:
            run = Run(self._location.open(self._session.settings.timeout_s))
            for attempt in pointers.attempts(run):
                if attempt.position < self._reported and attempt.position not in registered:
                    with suppress(CheckpointError):
                        pointers.remove(run, attempt)

    def _report_the_rest(self) -> None:
        for info in self._session.coordinator.call("pointed", self._session.caller):
            self._report(info)

    def _report(self, info: CheckpointInfo) -> None:
        """A barrier."""
        if position_of(info.path) <= self._reported:
            return
        self._reported, name = position_of(info.path), info.path.rpartition("/")[2]
        pointer = ray.train.Checkpoint(f"{self._path}/{pointers.POINTERS}/{name}", self._filesystem)
        with self._saver.held_up.running(), random_states.preserved():
            ray.train.report(
                {"step": info.step, **info.metrics},
                pointer if self._session.rank == 0 else None,
                checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
            )
