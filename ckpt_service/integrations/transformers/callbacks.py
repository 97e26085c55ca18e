"""The states of a Trainer's callbacks."""

from collections.abc import Iterable
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState, TrainerState


def states_of(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Give them as Trainer's own checkpoints have them."""
    stateful = [one for one in callbacks if isinstance(one, ExportableState)]
    return TrainerState(stateful_callbacks=stateful).stateful_callbacks


def put_back(callbacks: list[Any], states: dict[str, Any]) -> None:
    """Give each callback what it had counted. It keeps the arguments that this job has made it with."""
    for name, saved in states.items():
        alike = [one for one in callbacks if type(one).__name__ == name]
        if not isinstance(saved, list):
            saved = [saved]
        for callback, state in zip(alike, saved, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_own(callbacks: Iterable[Any], hook: str) -> bool:
    """Whether a callback has code for a hook that is not from Transformers."""
    modules = [getattr(getattr(one, hook), "__module__", "") for one in callbacks]
    return not all(module.startswith("transformers.") for module in modules)


def is_out_of_patience(callbacks: Iterable[Any]) -> bool:
    stoppers = [one for one in callbacks if isinstance(one, EarlyStoppingCallback)]
    return any(one.early_stopping_patience_counter >= one.early_stopping_patience for one in stoppers)
