"""For Ray Train: `checkpointer(state, **options)` and `dataset_shard(name)` inside a TorchTrainer's loop."""

from ckpt_service.actors.data.in_ray_train import dataset_shard
from ckpt_service.actors.ray_train import checkpointer

__all__ = ["checkpointer", "dataset_shard"]
