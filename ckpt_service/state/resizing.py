"""Restoring into a tensor of another size: the two share their first rows, columns and so on."""

from collections.abc import Iterator

from ckpt_service.format import Region, Shape
from ckpt_service.format.regions import intersect, slabs
from ckpt_service.state.pieces import Shard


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
