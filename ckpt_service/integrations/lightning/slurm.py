"""Lightning's requeue under Slurm, after a save of ours in place of its own."""

from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment

from ckpt_service.integrations.patching import replaced


def requeue_signal(trainer: Any) -> int | None:
    """Give the signal on which Lightning would put this job back in the queue, if there is one."""
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return environment.requeue_signal
    return None


def requeue_if_asked(trainer: Any, received: int | None) -> None:
    """All ranks call this once the last save has settled. None returns, and ends the job, before it is requeued."""
    number = requeue_signal(trainer)
    if number is None or not trainer.strategy.reduce_boolean_decision(received == number, all=False):
        return
    with (
        replaced(trainer, save_checkpoint=lambda _: None),
        replaced(trainer._checkpoint_connector, hpc_save_path=str),  # it fails beside any other file named ckpt_*
    ):
        trainer._signal_connector._slurm_sigusr_handler_fn(number, None)
    trainer.strategy.barrier()
