"""Hugging Face's Trainer, with its checkpoints in a run of ckpt-service."""

from ckpt_service.integrations.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
