"""For Ray: `checkpointer` inside a TorchTrainer's loop or a Tune trial, and `dataset_shard` inside that loop."""

from ckpt_service.actors.data.in_ray_train import dataset_shard
from ckpt_service.actors.ray_train import checkpointer

__all__ = ["checkpointer", "dataset_shard"]
