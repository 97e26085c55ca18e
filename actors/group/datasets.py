"""A group's Ray datasets. The driver owns their dealers, which outlast the workers.

Ray Data needs an extra, so it is imported only by a group that has a dataset.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import ray

from ckpt_service.actors.runtime.liveness import head_answers
from ckpt_service.actors.runtime.transport import wait_until_dead
from ckpt_service.errors import CheckpointError
from ckpt_service.protocol.messages.job import Caller

if TYPE_CHECKING:
    from ckpt_service.actors.data.dealer import Desk
    from ckpt_service.actors.data.shard import DatasetShard


def start_dealers(datasets: Mapping[str, Any] | None, config: Any, ends: ExitStack) -> tuple["Desk", ...]:
    """Start one for each dataset, and leave it to `ends` to end them."""
    if datasets is None:
        return ()
    if not isinstance(datasets, Mapping):
        raise CheckpointError(f"datasets must be a dict such as {{'train': dataset}}, not a {type(datasets).__name__}")
    from ray.train import DataConfig

    from ckpt_service.actors.data.dealer import start_dealer

    config = config or DataConfig()
    if not isinstance(config, DataConfig):
        raise CheckpointError(f"dataset_config must be a ray.train.DataConfig, not a {type(config).__name__}")
    desks = []
    for name, dataset in datasets.items():
        if callable(dataset):
            dataset = dataset()
        desks.append(start_dealer(name, dataset, config))
        ends.callback(_end, desks[-1].dealer)
    return tuple(desks)


def shards(desks: Iterable["Desk"], caller: Caller, stop: Future[None]) -> dict[str, "DatasetShard"]:
    """Build a worker's shards for one generation, whose end is `stop`."""
    if not desks:
        return {}
    from ckpt_service.actors.data.shard import DatasetShard

    return {desk.name: DatasetShard(desk, caller, stop) for desk in desks}


def _end(dealer: Any) -> None:
    if ray.is_initialized() and head_answers():
        ray.kill(dealer)
        wait_until_dead(dealer)
