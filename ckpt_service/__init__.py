"""A Ray-based distributed checkpoint service for PyTorch.

Names are imported on first use, so that listing checkpoints loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckpt_service.actors.checkpointer import Checkpointer as Checkpointer
    from ckpt_service.actors.client import RunClient as RunClient
    from ckpt_service.actors.client import connect as connect
    from ckpt_service.actors.group import TrainerGroup as TrainerGroup
    from ckpt_service.actors.pending import PendingSave as PendingSave
    from ckpt_service.actors.trainer import TaskContext as TaskContext
    from ckpt_service.errors import CheckpointError as CheckpointError
    from ckpt_service.loading import load as load
    from ckpt_service.options import Keep as Keep
    from ckpt_service.options import Schedule as Schedule
    from ckpt_service.options import Source as Source
    from ckpt_service.options import Staging as Staging
    from ckpt_service.results import CheckpointInfo as CheckpointInfo
    from ckpt_service.results import Recovery as Recovery
    from ckpt_service.results import Restored as Restored
    from ckpt_service.results import RunStatus as RunStatus
    from ckpt_service.results import TrainResult as TrainResult
    from ckpt_service.state.per_rank import PerRank as PerRank
    from ckpt_service.state.sampler import ElasticSampler as ElasticSampler
    from ckpt_service.storage.run import list_checkpoints as list_checkpoints

_MODULES = {
    "CheckpointError": "errors",
    "CheckpointInfo": "results",
    "Checkpointer": "actors.checkpointer",
    "ElasticSampler": "state.sampler",
    "Keep": "options",
    "PendingSave": "actors.pending",
    "PerRank": "state.per_rank",
    "Recovery": "results",
    "Restored": "results",
    "RunClient": "actors.client",
    "RunStatus": "results",
    "Schedule": "options",
    "Source": "options",
    "Staging": "options",
    "TaskContext": "actors.trainer",
    "TrainResult": "results",
    "TrainerGroup": "actors.group",
    "connect": "actors.client",
    "list_checkpoints": "storage.run",
    "load": "loading",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "ray_train":
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
