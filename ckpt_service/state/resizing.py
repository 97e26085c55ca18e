"""Restoring into a tensor of another size: the two share their first rows, columns and so on."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from ckpt_service.format import Region, Shape
from ckpt_service.format.regions import intersect, slabs
from ckpt_service.state.pieces import Shard

# Optimizer state that is an average or a sum of gradients. Other state, such as a copy of the weights or Rprop's
# step sizes, would do harm if it began at zero.
_MOMENTS = re.compile(r"avg|mom|sum|var|square|velocity|grad|kahan|compensation|^(acc_delta|exp_inf|prev|mu|nu|m|v)$")
# The fields by which a dict is known for the config of a model of Transformers, Diffusers or PEFT.
_OF_A_CONFIG = ("model_type", "_class_name", "peft_type")


def overlap(shard: Shard, shape: Shape) -> Iterator[Shard]:
    """Give the parts of a live shard that a saved tensor of `shape` has too, as shards of that one."""
    if shard.shape == shape:
        yield shard
        return
    for slab in slabs(shard.region, shard.shape):
        if box := intersect(slab.box, Region.whole(shape)):
            yield Shard(shape, box, shard.view_of(slab, box), shard.replicas)


def change_of(saved: Shape, live: Shape) -> str:
    """Say what has happened to a tensor, as the start of a note."""
    pairs = list(zip(saved, live, strict=True))
    if all(was <= now for was, now in pairs):
        return "grew"
    if all(was >= now for was, now in pairs):
        return "shrank"
    return "grew and shrank"


def starts_at_zero(field: str) -> bool:
    return bool(_MOMENTS.search(field))


def factor_shape(factor: Shape, saved: Shape, live: Shape) -> Shape | None:
    """Resize a moment that is reduced over some dimensions of its parameter, as Adafactor's are. None if in doubt."""
    if len(factor) == len(saved):
        if any(size not in (1, was) for size, was in zip(factor, saved, strict=True)):
            return None
        return tuple(now if size == was > 1 else size for size, was, now in zip(factor, saved, live, strict=True))
    kept = itertools.combinations(range(len(saved)), len(factor))
    shapes = {tuple(live[dim] for dim in dims) for dims in kept if tuple(saved[dim] for dim in dims) == factor}
    if len(shapes) != 1:
        return None
    return shapes.pop()


def is_config(value: Any) -> bool:
    """Whether a value of the state describes a model's sizes."""
    if isinstance(value, dict):
        return any(field in value for field in _OF_A_CONFIG)
    return any(hasattr(value, field) for field in _OF_A_CONFIG)
