"""What a module has logged: the last values, which schedulers and callbacks go by, and the epoch's running sums.

Lightning's own checkpoints have none of it.
"""

from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

_LAST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")


class _SavedMetadata(_Metadata):
    def __ne__(self, other: object) -> bool:
        """Take the settings of the next call of `log`, which Lightning would refuse if the program has changed them."""
        self.__dict__.update(other.__dict__)
        return False


class Logged:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        modules = trainer.lightning_module.named_modules()
        self._metrics = {name: module for name, module in modules if isinstance(module, Metric)}

    def state_dict(self) -> dict[str, Any]:
        names = {id(metric): name for name, metric in self._metrics.items()}
        sums = {}
        for key, result in self._results.items():
            is_known = result.is_tensor or id(result.value) in names
            if result.meta.on_epoch and not result.has_reset and is_known and result.meta.sync.group is None:
                sums[key] = _described(result, names)
        return {
            "last": {field: _detached(getattr(self._connector, field)) for field in _LAST_VALUES},
            "loop": [self._connector._first_loop_iter, self._connector._current_fx],
            "sums": sums,
            "metrics": {name: _sums_of(metric) for name, metric in self._metrics.items() if metric.update_called},
        }

    def load_state_dict(self, state: dict[str, Any], has_sums: bool) -> None:
        """The sums start again unless it `has_sums` of this very rank and epoch."""
        for field, values in state["last"].items():
            setattr(self._connector, field, dict(values))
        self._connector._first_loop_iter, self._connector._current_fx = state["loop"]
        self._results.clear()
        for name, metric in self._metrics.items():
            if not any(metric._persistent.values()):  # those are in the model's state dict
                metric.reset()
            if has_sums and name in state["metrics"]:
                _put_sums(metric, state["metrics"][name])
        if not has_sums:
            return
        for key, saved in state["sums"].items():
            if saved["metric"] is None or saved["metric"] in self._metrics:
                self._results[key] = self._built(saved)

    def _built(self, saved: dict[str, Any]) -> Any:
        meta = _SavedMetadata(reduce_fx=saved["reduce"], **saved["settings"])
        meta.sync = _Sync(self._trainer.strategy.reduce, saved["syncs"], saved["rank_zero_only"])
        result = _ResultMetric(meta, is_tensor=saved["metric"] is None)
        _put_sums(result, saved["sums"])
        if saved["metric"] is not None:
            result.value = self._metrics[saved["metric"]]
        return result


def _described(result: Any, names: dict[int, str]) -> dict[str, Any]:
    meta = result.meta
    metric = None
    if not result.is_tensor:
        metric = names[id(result.value)]
    return {
        "settings": {name: getattr(meta, name) for name in _SETTINGS},
        "reduce": meta.reduce_fx.__name__,
        "syncs": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "metric": metric,
        "sums": _sums_of(result),
    }


def _sums_of(metric: Any) -> dict[str, Any]:
    sums = {name: getattr(metric, name) for name in metric._defaults}
    for name, items in sums.items():
        if isinstance(items, list) and items and metric._reductions[name] is dim_zero_cat:
            shapes = {item.shape[1:] for item in items}
            if len(shapes) == 1:
                sums[name] = [dim_zero_cat(items)]  # one copy from the GPU, not thousands
    return _detached(sums) | {"_update_count": metric._update_count}


def _put_sums(metric: Any, sums: dict[str, Any]) -> None:
    for name, value in sums.items():
        setattr(metric, name, value)


def _detached(values: dict[str, Any]) -> dict[str, Any]:
    tensors = {name: value.detach() for name, value in values.items() if isinstance(value, torch.Tensor)}
    return {**values, **tensors}
