"""What TRL's trainers keep besides what Trainer does."""

from typing import Any


def changing_reference(trainer: Any) -> Any:
    """Give the reference model, if it follows the trained one."""
    if not getattr(trainer.args, "sync_ref_model", False):
        return None
    return getattr(trainer, "ref_model", None)


def completions_of(trainer: Any) -> dict[str, Any]:
    """Give the count of batches of a trainer that generates, and the completions that later steps still train on."""
    if not (hasattr(trainer, "_buffered_inputs") and hasattr(trainer.args, "steps_per_generation")):
        return {}
    batches_a_generation = trainer.args.steps_per_generation * trainer.args.num_iterations
    if trainer._step % batches_a_generation == 0:
        return {"_step": trainer._step, "_buffered_inputs": []}
    return {"_step": trainer._step, "_buffered_inputs": trainer._buffered_inputs}


def put_back(trainer: Any, completions: dict[str, Any], has_skipped: bool) -> None:
    """If the data `has_skipped` ahead, they are from weights that the run has given up, and TRL generates them anew."""
    vars(trainer).update(completions)
    if completions and has_skipped:
        trainer._buffered_inputs = None
