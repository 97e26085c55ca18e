"""A Checkpointer for all that an `Accelerator` holds."""

import os
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import accelerate

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.integrations.patching import iterated_by, wrapped
from ckpt_service.integrations.places.generators import batch_size_of, parts_of
from ckpt_service.integrations.places.prepared import Place, Reading, rescaled
from ckpt_service.integrations.plugin import PluginHooks, loop_state, open_rank, require, skipping
from ckpt_service.rank.checkpointer import Checkpointer
from ckpt_service.state import loaders
from ckpt_service.state.containers import Members
from ckpt_service.state.entries import State
from ckpt_service.state.per_rank import PerRank

__all__ = ["checkpointer"]

_LISTS = {"model": "_models", "optimizer": "_optimizers", "scheduler": "_schedulers", "registered": "_custom_objects"}


def checkpointer(
    accelerator: Any, url: str | os.PathLike[str], state: State | None = None, **options: Any
) -> Checkpointer:
    """Build a Checkpointer on every process, after `prepare` and `register_for_checkpointing`.

    Args:
        accelerator: Its objects are listed as "model", "optimizer", "scheduler", "loader", "registered" and "scaler".
            The second of a kind is "model_1", and so on.
        url: The run: a path or an fsspec URL that every process reaches.
        state: More to save. Those keys are added to this very dict, so plain data is read from it after a restore.
        options: Those of `Checkpointer`. The loaders are added to the `skip_data` of a `rollback`.
    """
    require(accelerator, f"accelerate {accelerate.__version__}", *_LISTS.values(), "_dataloaders", "step")
    if accelerator.distributed_type.value in ("MEGATRON_LM", "XLA"):
        raise CheckpointError(f"{accelerator.distributed_type.value} is not supported. Use DDP, FSDP or DeepSpeed")
    if state is None:
        state = {}
    kinds = {kind: getattr(accelerator, field) for kind, field in _LISTS.items()}
    listed = list(kinds["registered"])
    if state:
        listed += Members(state).values()
    watched = [
        _Loader(loader, accelerator) for loader in accelerator._dataloaders if not _is_resumed_by(listed, loader)
    ]
    kinds["loader"] = [PerRank(loader, _on_other_ranks) for loader in watched]
    found = {_key(kind, at): one for kind, items in kinds.items() for at, one in enumerate(items)}
    if accelerator.scaler is not None:
        found["scaler"] = accelerator.scaler
    found["accelerator"] = loop_state(lambda: accelerator.step, lambda step: setattr(accelerator, "step", step))
    if taken := [key for key in found if key in state and state[key] is not found[key]]:
        raise CheckpointError(f"the state has {abbreviate(taken)}, under which the accelerator's own objects are saved")
    state.update(found)
    loader_keys = [key for key in found if key.startswith("loader")]
    hooks = PluginHooks(state, dict.fromkeys(loader_keys, "that loader starts a new epoch"))
    rank = open_rank(url, state, skipping(options, loader_keys), hooks)

    def skip_first_batches(skip: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        is_there = any(one.place.loader is dataloader and one.place.is_resuming for one in watched)
        if is_there:
            return dataloader
        return skip(dataloader, num_batches)

    def prepare_data_loader(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not any(hasattr(part, "base_dataloader") for part in args):
            warnings.warn(
                "a loader that is prepared after checkpointer() starts from its beginning at each resume. If the model "
                "trains on it, prepare it first",
                stacklevel=4,
            )
        return prepare(*args, **kwargs)

    hooks.patches.enter_context(wrapped(accelerator, "skip_first_batches", skip_first_batches))
    hooks.patches.enter_context(wrapped(accelerator, "prepare_data_loader", prepare_data_loader))
    for loader in watched:
        loader.count_updates = lambda: rank.optimizer_steps
        hooks.patches.enter_context(iterated_by(loader.place.loader, loader.read))
    return rank.checkpointer()


def _key(kind: str, number: int) -> str:
    if number == 0:
        return kind
    return f"{kind}_{number}"


def _is_resumed_by(listed: list[Any], loader: Any) -> bool:
    """Whether the program itself saves a plain loader's sampler or dataset, which then knows the place."""
    if loader.use_stateful_dataloader:
        return False
    own = {id(one) for one in listed}
    own |= {id(one.value) for one in listed if isinstance(one, PerRank)}
    return any(id(part) in own for part in parts_of(loader.base_dataloader))


class _Loader:
    """Tells a pass that a resume goes on with from one that is over, as an evaluation's is however it was left."""

    def __init__(self, loader: Any, accelerator: Any) -> None:
        loaders.forget_early_shuffle(loader)
        self.place = Place(loader)
        self.count_updates: Callable[[], int] = int  # the steps of the optimizers
        self._ranks = accelerator.num_processes
        self._batch_samples = batch_size_of(loader.base_dataloader)
        if not accelerator.split_batches:
            self._batch_samples *= self._ranks
        self._under_way: list[Reading] = []
        self._left: Reading | None = None  # a pass of training that the loop has broken off
        self._starts_anew = False  # whether the loop has been seen to follow such a pass with another
        self._updates_at_load = 0

    def read(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        loader = self.place.loader
        saved = self.place.resumed
        if saved and saved["was_on_last_batch"] and loader.iteration == saved["epoch"] - 1:
            loader.iteration += 1  # the loop has set the epoch that was all but over
            return iter(())
        if saved and loader.iteration != saved["epoch"]:
            self.place.forget_pass()  # the loop has set another epoch
        elif self.place.is_resuming and self.count_updates() != self._updates_at_load:
            self.place.forget_pass()  # the loop has trained on a copy, from which it has cut the first batches itself
            loader.iteration += 1
        return self._batches(iterate)

    def _batches(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        resumed = self.place.resumed
        self._starts_anew |= self._left is not None
        self._left = None
        updates = self.count_updates()
        reading = Reading()
        self._under_way.append(reading)
        try:
            yield from self.place.read(reading, iterate)
        finally:
            self._under_way = [one for one in self._under_way if one is not reading]
            if not reading.is_drained and self.count_updates() != updates:
                self._left = None if self._starts_anew else reading
            elif not reading.is_drained and resumed and resumed["taken"]:
                self.load_state_dict(resumed)  # the loop has only looked at a batch

    def state_dict(self) -> dict[str, Any]:
        if self.place.resumed:
            return self.place.resumed
        reading = max(reversed(self._under_way), key=attrgetter("taken"), default=self._left)
        epoch = self.place.loader.iteration
        is_ending = bool(reading and reading.is_drained)
        if is_ending:
            reading = None
            epoch += 1  # on its last batch it has not yet counted the epoch
        return self.place.state_dict(reading) | {
            "epoch": epoch,
            "was_on_last_batch": is_ending,
            "sizes": [self._ranks, self._batch_samples],
            "starts_anew": self._starts_anew,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader = self.place.loader
        self._under_way = []
        self._left = None
        if "bookmark" not in state:  # release 0.2.0 saved only the state of a stateful loader
            loaders.set_state(loader, state)
            return
        ranks, batch_samples = state["sizes"]
        if state["taken"] and (ranks, batch_samples) != (self._ranks, self._batch_samples):
            state = state | self.place.moved(state, state["taken"] * batch_samples // self._batch_samples)
            state["sizes"] = [self._ranks, self._batch_samples]
        self.place.load_state_dict(state)
        self._starts_anew = state["starts_anew"]
        self._updates_at_load = self.count_updates()
        loader.iteration = state["epoch"]


def _on_other_ranks(saved: list[Any], _rank: int, world_size: int) -> Any:
    """Accelerate deals one sequence of batches to the ranks in turn, so rank 0's place stands for all."""
    if "bookmark" in saved[0]:
        return saved[0]
    return rescaled(saved[0], len(saved), world_size)
