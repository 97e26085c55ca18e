"""The shard of a dataset that was given to a TorchTrainer."""

from concurrent.futures import Future

import ray
import ray.train
from ray.exceptions import RayTaskError

from ckpt_service.actors.data.dealer import start_dealer
from ckpt_service.actors.data.shard import DatasetShard
from ckpt_service.actors.runtime import internals
from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.state import random_states


def dataset_shard(name: str) -> DatasetShard:
    """Give this worker's shard of the trainer's dataset `name`, to be listed in the state.

    It takes the place of `ray.train.get_dataset_shard`. The trainer's `DataConfig` must name the dataset's id column.
    """
    try:
        names, shards = internals.ray_train_datasets()
    except RuntimeError as error:
        raise CheckpointError(
            f"this is no worker of a Ray Train V2 trainer. In a TrainerGroup, use ctx.dataset_shard: {error}"
        ) from None
    if name not in names:
        raise CheckpointError(f"the trainer has no dataset {name!r}, only datasets={{{abbreviate(sorted(names))}}}")
    if name not in shards:
        context = ray.train.get_context()
        caller = Caller(0, context.get_world_rank(), context.get_world_size())
        try:
            with random_states.preserved():
                desk = internals.ray_train_desk(name, start_dealer)
        except RayTaskError as error:
            raise error.cause from None
        shards[name] = DatasetShard(desk, caller, Future())  # Ray Train ends a worker's waits by killing it
    return shards[name]
