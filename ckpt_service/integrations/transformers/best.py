"""Trainer's best checkpoint. It is marked when it is saved, and looked for among those that lead to the present."""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any

from ckpt_service.errors import CheckpointError
from ckpt_service.options import Keep
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Run, Standings
from ckpt_service.storage.run.retention import BEST_MARK
from ckpt_service.storage.run.run import place_of
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")

Inherited = tuple[int, str]  # the step and the path of a best checkpoint outside the run


def metric_of(args: Any) -> str | None:
    name = args.metric_for_best_model
    return name and f"eval_{name.removeprefix('eval_')}"


def keep_for(args: Any) -> Keep | None:
    if not args.save_total_limit:
        return None
    if not metric_of(args):
        return Keep(last=args.save_total_limit)
    return Keep(last=args.save_total_limit, best=1, metric=metric_of(args), mode=_mode(args))


def metrics_for(args: Any, state: Any) -> dict[str, float]:
    """Give what has been logged at this step, with the mark."""
    step = state.global_step
    metrics: dict[str, float] = {}
    for entry in reversed(state.log_history):
        if entry.get("step") != step:
            break
        metrics = {name: value for name, value in entry.items() if isinstance(value, float)} | metrics
    if name := metric_of(args):
        metrics[BEST_MARK] = -1
        if state.best_global_step == step:
            metrics |= {BEST_MARK: step, name: float(state.best_metric)}
    return metrics


def in_stock_folder(state: Mapping[str, Any]) -> Inherited | None:
    """Find the best among the folders of a stock Trainer that was taken over, by the fields of its state."""
    step, path = state["best_global_step"], state["best_model_checkpoint"]
    return (step, path) if path and path.endswith(f"checkpoint-{step}") and os.path.isdir(path) else None


def beside(source: str, storage_options: Mapping[str, Any] | None, args: Any, state: Any) -> Inherited | None:
    """Find the best in another run, which a restored checkpoint has come from."""
    place = place_of(Location.of(source, storage_options).open())
    if place is None or state.best_global_step is None:
        return None
    run, restored = place
    earlier = [attempt for attempt in run.attempts() if attempt.step == state.best_global_step and attempt <= restored]
    found = [info.path for info in Standings(run).among(earlier).values() if _is_the_best(info, args, state)]
    return (state.best_global_step, found[-1]) if found else None


def settle(run: Run, check_finite: bool, args: Any, state: Any, inherited: Inherited | None) -> str | None:
    """Give the path of the best.

    If its save has failed, or it has been deleted or damaged, the next best takes its place in Trainer's state.
    """
    name = metric_of(args)
    if name is None or state.best_global_step is None:
        return None
    lineage = [info for _, info in Standings(run, check_finite).lineage() if info.is_good]
    if best := next((info for info in lineage if _is_the_best(info, args, state)), None):
        return best.path
    if inherited and inherited[0] == state.best_global_step:
        return inherited[1]
    if not args.load_best_model_at_end:
        return None
    scored = [info for info in reversed(lineage) if not math.isnan(info.metrics.get(name, math.nan))]
    best = {"min": min, "max": max}[_mode(args)](scored, key=lambda info: info.metrics[name], default=None)
    if best is None:
        raise CheckpointError(f"{run.folder.url} has no good checkpoint with an {name}, so no best model can be loaded")
    log.warning(
        "the best model was that of step %d, with an %s of %g, but the run has no good checkpoint of it. "
        "The best that it has is that of step %d, with %g",
        *(state.best_global_step, name, state.best_metric, best.step, best.metrics[name]),
    )
    state.best_global_step = best.step
    state.best_metric = best.metrics[name]
    return best.path


def _is_the_best(info: CheckpointInfo, args: Any, state: Any) -> bool:
    is_marked = info.metrics.get(BEST_MARK) == state.best_global_step
    return is_marked and info.metrics.get(metric_of(args) or "", state.best_metric) == state.best_metric


def _mode(args: Any) -> str:
    return "max" if args.greater_is_better else "min"
