"""Starting torchdata's StatefulDataLoader over a sampler that keeps no state. Touches its private iterator.

To resume, it starts such a sampler anew, perhaps several times, and skips indexes. Each start must draw the same order.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from ckpt_service.integrations.patching import iterated_by, overridden
from ckpt_service.integrations.places.generators import Generators
from ckpt_service.integrations.places.tape import FIRST_INDEX, SAMPLER_START, Tape


def start(loader: Any, tape: Tape, generators: Generators) -> Iterator[Any]:
    """Start a new pass, and note the states that its order comes from."""
    if loader._initial_iter_for_state_dict and _has_workers_for_indexes(loader):
        loader.load_state_dict(loader.state_dict())  # it has started early, with nothing noted
        with generators.preserved():
            return _iterate(loader, tape.mark)
    if loader.next_iter_state and loader.next_iter_state.get("_iterator_finished"):
        with generators.preserved(), _noting_workers(loader):  # it takes up the finished pass, only to drop it
            loader._iterator = loader._get_iterator()
    return _iterate(loader, tape.mark)


def resume(loader: Any, tape: Tape) -> Iterator[Any]:
    """Start the pass that the loader has been given the state of. Call this while the tape repeats its start."""
    is_starting = True

    def rewind(number: int) -> None:
        if is_starting:
            tape.rewind(number)

    iterator: Any = _iterate(loader, rewind)
    is_starting = False
    if type(iterator._sampler_iter) is islice:  # it would skip, and draw the order, only at the next fetch
        tape.rewind(0)
        first = list(islice(iterator._sampler_iter, 1))
        iterator._sampler_iter = chain(first, iterator._sampler_iter)
    return iterator


def _iterate(loader: Any, before_draw: Callable[[int], None]) -> Iterator[Any]:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, Sampler) or hasattr(sampler, "state_dict"):
        with _noting_workers(loader):
            return iter(loader)

    def drawn(indexes: Iterator[Any]) -> Iterator[Any]:
        before_draw(FIRST_INDEX)
        yield from indexes

    def draw(iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        before_draw(SAMPLER_START)
        indexes = iterate()
        if hasattr(indexes, "state_dict"):
            return indexes
        return drawn(indexes)

    with iterated_by(sampler, draw), _noting_workers(loader):
        return iter(loader)


def _noting_workers(loader: Any) -> AbstractContextManager[None]:
    if not _has_workers_for_indexes(loader):
        return nullcontext()
    from ckpt_service.integrations.places import stateful_workers  # it needs torchdata

    return overridden(loader, "_get_iterator", partial(stateful_workers.get_iterator, loader))


def _has_workers_for_indexes(loader: Any) -> bool:
    """A stream may draw its order as it starts, so its workers must start from the seed that torchdata gives back."""
    return loader.num_workers > 0 and not isinstance(loader.dataset, IterableDataset)
