"""For Ray Train: `checkpointer(state, **options)` inside a TorchTrainer's loop."""

from ckpt_service.actors.ray_train import checkpointer

__all__ = ["checkpointer"]
