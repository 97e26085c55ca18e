"""What Lightning's own callbacks need, beyond their state dicts, to go on exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, callbacks

from ckpt_service.errors import CheckpointError
from ckpt_service.integrations.patching import replaced

# At the start of training or of an epoch, these change nothing that a restore of the tensors puts right.
_HARMLESS = (
    callbacks.ProgressBar,
    callbacks.LearningRateMonitor,
    callbacks.GradientAccumulationScheduler,
    callbacks.ThroughputMonitor,
)


def refuse_inexact(trainer: Any) -> None:
    if _all_of(trainer, callbacks.ModelPruning):
        raise CheckpointError(
            "a job with ModelPruning cannot be resumed exactly, since that callback does not save its masks' history "
            "or the first weights. Prune before or after fit, or use ModelCheckpoint"
        )


def may_write_in(hook: str, trainer: Any) -> bool:
    """Whether the module or a callback has code for a hook that might change the weights or the optimizers."""
    if getattr(type(trainer.lightning_module), hook) is not getattr(LightningModule, hook):
        return True
    methods = [getattr(one, hook) for one in trainer.callbacks if not isinstance(one, _HARMLESS)]
    return any(getattr(method, "__func__", None) is not getattr(Callback, hook) for method in methods)


def has_stopped_for_good(trainer: Any) -> bool:
    """Whether a job that ended early would have to end again. Any other reason to stop was one for that job alone."""
    if any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in _all_of(trainer, callbacks.EarlyStopping)):
        return True
    left_s = [timer.time_remaining() for timer in _all_of(trainer, callbacks.Timer)]
    return any(seconds is not None and seconds <= 0 for seconds in left_s)


def resume_averaging(trainer: Any, first_schedulers: list[Any]) -> None:
    """Have StochasticWeightAveraging put its scheduler in place, if it had at the save. Call it once that is loaded."""
    for averaging in _all_of(trainer, callbacks.StochasticWeightAveraging):
        trainer.lr_scheduler_configs[:] = first_schedulers
        averaging._initialized = False
        averaging._swa_scheduler = None
        averaging.n_averaged = None
        averaging._accumulate_grad_batches = trainer.accumulate_grad_batches
        if averaging._scheduler_state is not None:
            epochs = trainer.fit_loop.epoch_progress.current
            with replaced(epochs, processed=averaging.swa_start, completed=averaging.swa_start), _same_rates(trainer):
                averaging.on_train_epoch_start(trainer, trainer.lightning_module)


@contextmanager
def _same_rates(trainer: Any) -> Iterator[None]:
    groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
    yield
    for group, settings in groups:
        group.update(settings)


def _all_of(trainer: Any, kind: type) -> list[Any]:
    return [one for one in trainer.callbacks if isinstance(one, kind)]
