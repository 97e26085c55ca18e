"""Refusing to train on a shard that the state does not list. It needs no extra, since every group asks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckpt_service.errors import CheckpointError
from ckpt_service.state.containers import Members, State

if TYPE_CHECKING:
    from ckpt_service.actors.data.shard import DatasetShard


def require_listed(shards: Mapping[str, "DatasetShard"], state: State) -> None:
    """Raise if a save of `state` would lose a place. A shard that is read whole between two steps has none."""
    for name, shard in shards.items():
        if not (shard.value.record.is_empty or any(value is shard for value in Members(state).values())):
            raise CheckpointError(
                f"the shard of the dataset {name!r} is in mid-epoch and not in the state, so a resume would repeat "
                'its rows. List it there, as in state = {"model": model, "data": shard}'
            )
