"""The learning rate of a Trainer whose total of steps has been counted anew."""

from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ckpt_service.integrations.patching import replaced
from ckpt_service.integrations.schedules import put_at


def stretch_schedule(trainer: Any, max_steps: int, is_changed: bool, step: int | None = None) -> None:
    """Have a restored schedule end at `max_steps`, if Trainer has made it. Unless that `is_changed`, the rates stay.

    One that was not restored is put at `step`, since Trainer's schedules span the whole run.
    """
    scheduler = trainer.lr_scheduler
    is_trainers = trainer._created_lr_scheduler
    if trainer.is_deepspeed_enabled:  # it is in a wrapper, and one from DeepSpeed's config is no LambdaLR
        scheduler = getattr(scheduler, "scheduler", scheduler)
        is_trainers = True
    if not (is_trainers and isinstance(scheduler, LambdaLR)):
        return
    groups = trainer.optimizer.param_groups
    rates = [group["lr"] for group in groups]
    with replaced(trainer, lr_scheduler=None):
        trainer.create_scheduler(max_steps)
        scheduler.lr_lambdas = trainer.lr_scheduler.lr_lambdas
    if step is not None:
        put_at(scheduler, step)
    elif is_changed:
        put_at(scheduler, scheduler.last_epoch)
    else:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
