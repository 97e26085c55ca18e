"""A Ray-based distributed checkpoint service for PyTorch.

Names are imported on first use, so that listing checkpoints loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckpt_service.actors.group.group import TrainerGroup as TrainerGroup
    from ckpt_service.actors.group.trainer import TaskContext as TaskContext
    from ckpt_service.actors.service.client import RunClient as RunClient, connect as connect
    from ckpt_service.errors import CheckpointError as CheckpointError
    from ckpt_service.following.follower import follow as follow
    from ckpt_service.following.version import Version as Version
    from ckpt_service.loading import load as load
    from ckpt_service.options import (
        Keep as Keep,
        Rollback as Rollback,
        Schedule as Schedule,
        Staging as Staging,
    )
    from ckpt_service.rank.checkpointer import Checkpointer as Checkpointer, PendingSave as PendingSave
    from ckpt_service.results import (
        CheckpointInfo as CheckpointInfo,
        Recovery as Recovery,
        Restored as Restored,
        RunStatus as RunStatus,
        TrainResult as TrainResult,
    )
    from ckpt_service.source import Source as Source
    from ckpt_service.state.parts import Parts as Parts
    from ckpt_service.state.per_rank import PerRank as PerRank
    from ckpt_service.state.sampler import ElasticSampler as ElasticSampler
    from ckpt_service.storage.run.listing import list_checkpoints as list_checkpoints
    from ckpt_service.storage.run.pinning import pin as pin, unpin as unpin

_NAMES = {
    "actors.group.group": "TrainerGroup",
    "actors.group.trainer": "TaskContext",
    "actors.service.client": "RunClient connect",
    "errors": "CheckpointError",
    "following.follower": "follow",
    "following.version": "Version",
    "loading": "load",
    "options": "Keep Rollback Schedule Staging",
    "rank.checkpointer": "Checkpointer PendingSave",
    "results": "CheckpointInfo Recovery Restored RunStatus TrainResult",
    "source": "Source",
    "state.parts": "Parts",
    "state.per_rank": "PerRank",
    "state.sampler": "ElasticSampler",
    "storage.run.listing": "list_checkpoints",
    "storage.run.pinning": "pin unpin",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "ray_train":
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
