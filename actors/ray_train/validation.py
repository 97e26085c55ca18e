"""Ray Train's asynchronous validation: which checkpoints get it, and deleting them once it is over.

Ray Train keeps a pointer for as long as its validation is pending, and so the checkpoint stays.
"""

import functools
import logging
from collections.abc import Callable

from ray.train import ValidationTaskConfig

from ckpt_service.actors.runtime import train_controller
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Settings
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Run
from ckpt_service.storage.run.pruning import Pruner
from ckpt_service.storage.run.retention import Selection

log = logging.getLogger("ckpt_service")

Validation = bool | ValidationTaskConfig | Callable[[CheckpointInfo], bool | ValidationTaskConfig] | None


def chosen_validation(validation: Validation) -> Validation:
    """Check the option now, and not at the first commit."""
    has_function = train_controller.has_validation_function()
    if validation is None:
        return has_function
    if not (isinstance(validation, bool | ValidationTaskConfig) or callable(validation)):
        raise CheckpointError(
            f"validation must be a bool, a ValidationTaskConfig or a function that returns one, not {validation!r:.80}"
        )
    if validation and not has_function:
        raise CheckpointError("validation needs a function to run: give the trainer a validation_config")
    return validation


def validation_of(checkpoint: CheckpointInfo, validation: Validation) -> bool | ValidationTaskConfig:
    if callable(validation):
        validation = validation(checkpoint)
    if isinstance(validation, ValidationTaskConfig):
        return validation
    return bool(validation)


def prune_after_validations(settings: Settings) -> None:
    """Have the controller delete what the last validations release.

    Those end after the workers. A worker must not wait for them, since they may be waiting for its GPU.
    """
    train_controller.call_at_shutdown(functools.partial(_prune, settings), settings.timeout_s)


def _prune(settings: Settings) -> None:
    try:
        run = Run(settings.location.open(settings.timeout_s))
        selection = Selection(
            run, settings.keep, check_finite=settings.check_finite, safety_saves=settings.safety_saves
        )
        pruner = Pruner(run, selection, on_removed=functools.partial(log.info, "removed %s: %s"))
        pruner.withdraw()
        pruner.sweep(lambda *_: False)
    except CheckpointError as error:
        log.warning("old checkpoints were not removed, which `ckpt-service prune` can do: %s", error)
