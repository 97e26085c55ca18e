"""Nested dicts of which each rank may hold another part, as DCP's callers give them, and their dotted names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ckpt_service.format.values import MAX_DEPTH, NATIVE, refusal


@dataclass(frozen=True)
class Merged:
    """Marks plain data that is merged with the other ranks'. Where copies differ, each rank stores its own.

    With `is_late` its tensors stay as they are until the next optimizer step.
    """

    value: Any
    is_late: bool = False


class Place(NamedTuple):
    """Where a part of a nested dict is."""

    container: Any
    key: Any
    is_leaf: bool


def places(tree: Any, tensor: Any = Tensor, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Place]]:
    """Yield all the parts of a dict under their dotted names. A list is one leaf unless it has a `tensor` or a dict."""
    if depth > MAX_DEPTH:
        raise refusal((prefix[:80],), f"it nests deeper than the limit of {MAX_DEPTH} levels")
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    for key, item in items:
        is_leaf = not _branches(item, tensor, depth)
        yield f"{prefix}{key}", Place(tree, key, is_leaf)
        if not is_leaf:
            yield from places(item, tensor, f"{prefix}{key}.", depth + 1)


def union_of(trees: Iterable[Any]) -> Any:
    """Merge dicts at every depth. Of anything else, the first counts."""
    first, *others = trees
    others = [tree for tree in others if isinstance(tree, dict)]
    if not (others and isinstance(first, dict)):
        return first
    keys = dict.fromkeys(key for tree in (first, *others) for key in tree)
    return {key: union_of(tree[key] for tree in (first, *others) if key in tree) for key in keys}


def _branches(item: Any, tensor: Any, depth: int) -> bool:
    if not isinstance(item, list) or NATIVE.issuperset(map(type, item)):
        return isinstance(item, Mapping)
    return depth > MAX_DEPTH or any(isinstance(inner, tensor) or _branches(inner, tensor, depth + 1) for inner in item)
