"""Schedules that a framework makes for the whole run, as a function of the step."""

from torch.optim.lr_scheduler import LambdaLR


def put_at(scheduler: LambdaLR, step: int) -> None:
    """Give a scheduler and its optimizer the rates that follow `step`."""
    scheduler.last_epoch = step
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    scheduler._last_lr = [base * factor(step) for base, factor in pairs]
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        group["lr"] = rate
