"""A Checkpointer inside a Ray Train loop or a Tune trial, which tells Ray of each commit."""

from ckpt_service.actors.ray_train.opening import checkpointer
