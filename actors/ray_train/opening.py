"""Building a Checkpointer from what Ray Train or Tune knows of the process that calls."""

import logging
from dataclasses import replace
from typing import Any

import ray.train

from ckpt_service.actors.ray_train import cloning
from ckpt_service.actors.ray_train.train import TrainReporter
from ckpt_service.actors.ray_train.tune import TuneReporter
from ckpt_service.actors.ray_train.validation import Validation, chosen_validation
from ckpt_service.actors.runtime import internals
from ckpt_service.actors.runtime.transport import RayTransport
from ckpt_service.actors.runtime.tune_session import TuneSession
from ckpt_service.arrow_paths import as_url
from ckpt_service.errors import CheckpointError
from ckpt_service.options import Keep
from ckpt_service.protocol import Settings
from ckpt_service.rank.checkpointer import Checkpointer
from ckpt_service.rank.handle import RankHandle
from ckpt_service.source import SourceLike
from ckpt_service.state.entries import State
from ckpt_service.storage.run import RUN_FOLDER

log = logging.getLogger("ckpt_service")

# And whatever has a pointer.
_ONLY_THE_LATEST = Keep(last=1)


def checkpointer(state: State, *, validation: Validation = None, **options: Any) -> Checkpointer:
    """Build a Checkpointer for `state`, on every worker of a TorchTrainer or in the function of a Tune trial.

    The run is the folder `ckpt-service` in the experiment's, or in the trial's. Ray is given a small pointer to each
    checkpoint, with its metrics and step, at a boundary after the commit or else at the close.

    Args:
        state: A dict of the things to save.
        validation: Which checkpoints Ray Train validates. By default all are, if the trainer has a `validation_config`.
            Give what `ray.train.report` takes, or a function that returns that for a `CheckpointInfo`.
        options: Those of `Checkpointer`.
    """
    init_from = options.pop("init_from", None)
    if options.pop("process_group", None) is not None:
        raise CheckpointError("a report to Ray needs every worker, so this takes no process_group")
    session = TuneSession.current()
    if session is None:
        return _in_worker(state, init_from, validation, options)
    if validation:
        raise CheckpointError("only a TorchTrainer validates. In a Tune trial, pass your scores to tune.report")
    return _in_trial(session, state, init_from, options)


def _in_worker(
    state: State, init_from: SourceLike | None, validation: Validation, options: dict[str, Any]
) -> Checkpointer:
    try:
        context = ray.train.get_context()
        storage = context.get_storage()
        num_to_keep = internals.ray_train_num_to_keep()
    except (RuntimeError, NotImplementedError) as error:
        raise CheckpointError(
            f"this is no worker of a Ray Train V2 trainer and no function of a Tune trial, so use Checkpointer: {error}"
        ) from None
    validation = chosen_validation(validation)
    is_first = context.get_world_rank() == 0
    path = f"{storage.experiment_fs_path}/{RUN_FOLDER}"
    settings = _settings(storage.storage_filesystem, path, options)
    if settings.read_only:
        return RankHandle.join(RayTransport(), settings, state, init_from).checkpointer()
    if num_to_keep and settings.keep.keeps_all:
        settings = replace(settings, keep=_ONLY_THE_LATEST)
    elif not num_to_keep and not settings.keep.keeps_all and is_first:
        log.warning(
            "keep removes nothing while Ray Train holds every checkpoint: set CheckpointConfig(num_to_keep=...)"
        )
    return _join(settings, state, init_from, TrainReporter(storage.storage_filesystem, path, state, validation))


def _in_trial(
    session: TuneSession, state: State, init_from: SourceLike | None, options: dict[str, Any]
) -> Checkpointer:
    settings = _settings(session.filesystem, f"{session.trial_path}/{RUN_FOLDER}", options)
    if settings.read_only:
        return RankHandle.join(RayTransport(), settings, state, init_from).checkpointer()
    if settings.keep.keeps_all:  # a trial is not told `num_to_keep`. Without that, Tune keeps every pointer.
        settings = replace(settings, keep=_ONLY_THE_LATEST)
    given = cloning.given_checkpoint(settings)
    try:
        return _join(settings, state, init_from, TuneReporter(session, state, given))
    except BaseException:
        if given:
            given.release()
        raise


def _settings(filesystem: Any, path: str, options: dict[str, Any]) -> Settings:
    url, found = as_url(filesystem, path)
    options["storage_options"] = found | dict(options.get("storage_options") or {})
    settings = Settings.of(url, **options)
    # Ray would take a loop that stops for one that has finished. It restarts the job when a node goes.
    return replace(settings, stops_on_preemption=False, announces_commits=True, writes_pointers=True)


def _join(
    settings: Settings, state: State, init_from: SourceLike | None, reporter: TrainReporter | TuneReporter
) -> Checkpointer:
    rank = RankHandle.join(RayTransport(), settings, state, init_from, hooks=reporter)
    try:
        reporter.start(rank)
    except BaseException:
        rank.close(failing=True)
        raise
    return rank.checkpointer()
