"""Trainer's best checkpoint. It is marked when it is saved, and looked for among those that lead to the present.

As in stock Trainer, a step with the best score so far becomes the best checkpoint only if Trainer saves that very step.
"""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError
from ckpt_service.options import Keep
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import Run, Standings
from ckpt_service.storage.run.retention import BEST_MARK
from ckpt_service.storage.run.run import place_of
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")


class Best(NamedTuple):
    step: int
    score: float | None = None
    path: str | None = None  # if it lies outside the run


def keep_for(args: Any) -> Keep | None:
    if not args.save_total_limit:
        return None
    if not args.metric_for_best_model:
        return Keep(last=args.save_total_limit)
    return Keep(last=args.save_total_limit, best=1, metric=_metric(args), mode=_mode(args))


def metrics_for(args: Any, state: Any) -> dict[str, float]:
    """Give what has been logged at this step, with the mark."""
    step = state.global_step
    metrics: dict[str, float] = {}
    for entry in reversed(state.log_history):
        if entry.get("step") != step:
            break
        metrics = {name: value for name, value in entry.items() if isinstance(value, float)} | metrics
    if args.metric_for_best_model:
        metrics[BEST_MARK] = -1
        if state.best_global_step == step:
            metrics |= {BEST_MARK: step, _metric(args): float(state.best_metric)}
    return metrics


def in_records(records: Mapping[str, Any], stock_folder: str | None) -> Best | None:
    """Read it from ours, or else take the folder that a stock Trainer's state names."""
    if records.get("best"):
        return Best(*records["best"])
    if records.get("best_step") is not None:  # as release 0.2.0 wrote it
        return Best(records["best_step"])
    if stock_folder and os.path.isdir(stock_folder):
        return Best(int(stock_folder.rpartition("-")[2]), path=stock_folder)
    return None


def beside(best: Best, source: str, storage_options: Mapping[str, Any] | None, args: Any) -> Best:
    """Look for it in another run, which a restored checkpoint has come from."""
    place = place_of(Location.of(source, storage_options).open())
    if place is None or best.path:
        return best
    run, restored = place
    earlier = [attempt for attempt in run.attempts() if attempt.step == best.step and attempt <= restored]
    found = [info.path for info in Standings(run).among(earlier).values() if _is_it(info, best, args)]
    if not found:
        return best
    return best._replace(path=found[-1])


def path_of(best: Best, run: Run, check_finite: bool, args: Any, state: Any) -> str | None:
    """Find it. If its save has failed or it is no longer good, the next best takes its place, in `state` too."""
    lineage = [info for _, info in Standings(run, check_finite).lineage() if info.is_good]
    if found := next((info for info in lineage if _is_it(info, best, args)), None):
        return found.path
    if best.path or not args.load_best_model_at_end:
        return best.path
    name = _metric(args)
    scored = [info for info in reversed(lineage) if not math.isnan(info.metrics.get(name, math.nan))]
    if not scored:
        raise CheckpointError(f"{run.folder.url} has no good checkpoint with an {name}, so no best model can be loaded")
    pick = max if args.greater_is_better else min
    found = pick(scored, key=lambda info: info.metrics[name])
    log.warning(
        "the best model was that of step %d, but the run has no good checkpoint of it. The next best is step %d",
        best.step,
        found.step,
    )
    state.best_global_step = found.step
    state.best_metric = found.metrics[name]
    return found.path


def _is_it(info: CheckpointInfo, best: Best, args: Any) -> bool:
    return info.metrics.get(BEST_MARK) == best.step and best.score in (None, info.metrics.get(_metric(args)))


def _metric(args: Any) -> str:
    return f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"


def _mode(args: Any) -> str:
    if args.greater_is_better:
        return "max"
    return "min"
