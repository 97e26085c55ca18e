"""torchdata's StatefulDataLoader, alone or inside Accelerate's. Touches their private attributes.

Starting a loader's iterator draws from the global generators. A loader starts one in order to give its state, and
another after it was given one, and an unbroken run does neither.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ckpt_service.state import random_states

# In the loader's state dict, for what that leaves out. The loader ignores it.
_EXTRAS = "_ckpt_service"
_SHUFFLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def is_stateful_loader(value: Any) -> bool:
    """Recognise a StatefulDataLoader. Accelerate's loaders pass for the class that they wrap."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, module.StatefulDataLoader)


def get_state(loader: Any) -> dict[str, Any]:
    """Take its state, and leave it as it was. Call this with the random states preserved."""
    inner = _inner(loader)
    if inner._iterator is None and inner.next_iter_state is not None:
        state = inner.next_iter_state
    elif inner._iterator is None:
        state = inner.state_dict() | {_EXTRAS: {"is_unstarted": True}}
        inner.load_state_dict(state)  # so that its real start draws, as it would have
    elif inner is loader:
        state = loader.state_dict()
    else:
        epoch = loader.iteration
        # On its last batch it counts as finished, but has not yet counted the epoch.
        if loader.end_of_dataloader and any(loader is one for one in loader.gradient_state.dataloader_references):
            epoch += 1
        seeds = [sampler.initial_seed for sampler in _seeded_samplers(inner)]
        state = loader.state_dict() | {_EXTRAS: {"epoch": epoch, "seeds": seeds}}
    return state


def set_state(loader: Any, state: dict[str, Any]) -> None:
    """The iterator still starts when the loop asks for it, which may be after a `set_epoch`."""
    inner = _inner(loader)
    extras = state.get(_EXTRAS, {})
    loader.load_state_dict(state)
    if "epoch" in extras and inner is not loader:
        loader.iteration = extras["epoch"]
        for sampler, seed in zip(_seeded_samplers(inner), extras["seeds"], strict=False):
            sampler.initial_seed = seed
    vars(inner).pop("_get_iterator", None)
    if state and not extras.get("is_unstarted"):
        inner._get_iterator = functools.partial(_resume, inner)


def as_finished(state: dict[str, Any]) -> dict[str, Any]:
    """Make a state from which the loader starts a new pass, wherever the last one was left."""
    if state.get(_EXTRAS, {}).get("is_unstarted"):
        return state
    return state | {"_iterator_finished": True}


def forget_early_shuffle(loader: Any) -> None:
    """Have a prepared loader draw its first order when the loop starts it, so that the draw can be made again.

    With workers it has drawn one while it was being prepared, from a sampler that Accelerate may since have replaced.
    """
    inner = _inner(loader)
    is_shuffled = any(isinstance(sampler, _SHUFFLERS) for sampler in _samplers(inner))
    if is_stateful_loader(inner) and inner.num_workers and inner._initial_iter_for_state_dict and is_shuffled:
        inner.load_state_dict({})


def caveat(loader: Any) -> str | None:
    """Why it cannot go on in the order that it was in, if it cannot."""
    for sampler in _samplers(_inner(loader)):
        if type(sampler) in _SHUFFLERS:
            return (
                f"goes on in another order, since torch's {type(sampler).__name__} keeps no state; use "
                "StatefulDataLoader(shuffle=True), Accelerate's use_seedable_sampler, or ElasticSampler"
            )
    return None


def _resume(inner: Any) -> Any:
    del inner._get_iterator
    with random_states.preserved():
        return inner._get_iterator()


def _inner(loader: Any) -> Any:
    return vars(loader).get("base_dataloader", loader)


def _samplers(holder: Any) -> Iterator[Any]:
    """The one that it draws from, then the one that that draws from, and so on."""
    for name in ("batch_sampler", "sampler"):
        if (sampler := getattr(holder, name, None)) is not None:
            yield sampler
            yield from _samplers(sampler)
            return


def _seeded_samplers(inner: Any) -> list[Any]:
    return [sampler for sampler in _samplers(inner) if type(getattr(sampler, "initial_seed", None)) is int]
