"""Putting together what ranks, or the parts of one rank, hold under one key."""

from collections.abc import Iterable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from ckpt_service.errors import DamageError
from ckpt_service.format import Saved
from ckpt_service.format.envelope import pack


def scope_of(names: Any) -> int:
    """Ranks that list the same names under a key must agree on its header, and the checkpoint has it once."""
    return xxh3_64_intdigest(pack(names))


def headers(saved: Saved, key: str) -> list[bytes]:
    """Read the value `key` of each group of ranks that listed other names there."""
    if (key,) not in saved.writers:
        return [saved.value((key,))]
    found = saved.rank_values((key,), saved.writers[(key,)])
    if not found or None in found:
        raise DamageError(f"{saved.path} is malformed: a rank lacks its value of {key}")
    return list(filter(None, found))


def in_model_order(sequences: Sequence[Iterable[str]]) -> list[str]:
    """Merge lists of dotted names into the order that the whole model has, as far as they show it.

    Numbered siblings go by their numbers, so that interleaved stages and experts fall into place. Any other name goes
    just before the next one of its list that is known already.
    """
    if len(sequences) == 1:
        return list(sequences[0])
    return list(map(".".join, _merge([_paths(s) for s in sequences])))


def _paths(names: Iterable[str]) -> list[tuple[str, ...]]:
    return [tuple(name.split(".")) for name in names]


def _merge(sequences: list[list[tuple[str, ...]]]) -> list[tuple[str, ...]]:
    order: list[str] = []
    below: dict[str, list[list[tuple[str, ...]]]] = {}
    for paths in sequences:
        own: dict[str, list[tuple[str, ...]]] = {}
        for path in filter(None, paths):
            own.setdefault(path[0], []).append(path[1:])
        at = len(order)
        for head in reversed(own):
            if head in below:
                at = order.index(head)
            else:
                order.insert(at, head)
            below.setdefault(head, []).append(own[head])
    if all(head.isdecimal() for head in order):
        order.sort(key=lambda head: (len(head), head))
    merged = [(head, *rest) for head in order for rest in _merge(below[head])]
    if any(() in paths for paths in sequences):
        return [(), *merged]
    return merged
