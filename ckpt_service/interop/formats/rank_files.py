"""Checkpoints in which each rank has written its own shards to a file of its own, as verl does."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from ckpt_service.errors import CheckpointError, DamageError, abbreviate, name_ranks
from ckpt_service.format import Region, StoredPiece
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor, RankShard, Unbuilt, leaves
from ckpt_service.state.sharding.dtensor import region_at

_FILE = re.compile(r"(?P<stem>.*?)[-_.]?(?:world_size_(?P<size>\d{1,6})_)?rank[-_]?(?P<rank>\d{1,6})\.(pt|pth|bin)")


def rank_files(url: str, names: Sequence[str]) -> dict[str, list[str]]:
    """Group such files by what they hold, each group in the order of ranks. Raises if a rank's is missing."""
    groups: dict[str, dict[int, str]] = {}
    sizes = set()
    for match in filter(None, map(_FILE.fullmatch, names)):
        groups.setdefault(match["stem"], {})[int(match["rank"])] = match[0]
        sizes.add(int(match["size"] or 0))
    if len(sizes - {0}) > 1:
        raise CheckpointError(f"{url} has the files of several world sizes ({abbreviate(sorted(sizes))}): keep one")
    # A name such as lora_rank8.pt means something else.
    groups = {stem: files for stem, files in groups.items() if 0 in files or len(files) > 1 or any(sizes)}
    world_size = max([*sizes, *(max(files) + 1 for files in groups.values())], default=0)
    for files in groups.values():
        if missing := set(range(world_size)) - files.keys():
            raise DamageError(f"{url} has {min(files.values())}, but lacks that file of {name_ranks(missing)}")
    return {stem: [files[rank] for rank in range(world_size)] for stem, files in groups.items()}


def merge_ranks(trees: Sequence[Any], url: str) -> Any:
    """Put the ranks' shards together. Of all else, rank 0's is taken. Call it while `parsing`."""
    kinds = {leaf.name.rpartition(".")[2] for leaf in leaves(trees[0]) if isinstance(leaf, Unbuilt)}
    if "ShardedTensor" in kinds:
        raise _of_fsdp1(url)
    return _merge(trees, url, "")


def require_shards(trees: Sequence[Any], url: str) -> None:
    """Refuse ranks' files that do not say which part of the whole each holds."""
    if len(trees) > 1 and not any(isinstance(leaf, RankShard) for tree in trees for leaf in leaves(tree)):
        raise _of_fsdp1(url)


def require_whole(tree: Any, url: str) -> None:
    """Refuse one rank's file that was given alone."""
    if any(isinstance(leaf, RankShard) for leaf in leaves(tree)):
        raise CheckpointError(
            f"{url} holds only one rank's shards. Give the folder that has the files of all ranks, each with its "
            "number in its name, as in model_rank_0.pt"
        )


def _of_fsdp1(url: str) -> CheckpointError:
    return CheckpointError(
        f"{url} has a file for each rank, and no DTensors in them. If they are copies, give the path of one. Those "
        "of FSDP1 do not say which parameter a slice belongs to, and cannot be read: load them with FSDP1, and save "
        "a full state dict or a DCP folder"
    )


def _keys_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container)
    return list(range(len(container)))


def _merge(items: Sequence[Any], url: str, path: str) -> Any:
    first = items[0]
    if any(isinstance(item, RankShard) for item in items):
        return next((item for item in items if isinstance(item, LazyTensor)), None) or _joined(items, path)
    if not isinstance(first, dict | list) or not any(
        isinstance(leaf, RankShard) for item in items for leaf in leaves(item)
    ):
        return first
    keys = [_keys_of(item) for item in items]
    if any(set(own) != set(keys[0]) for own in keys):
        raise CheckpointError(f"the ranks' files in {url} have different names at {path or 'the top'}, as stages do")
    merged = {key: _merge([item[key] for item in items], url, f"{path}.{key}".lstrip(".")) for key in keys[0]}
    if isinstance(first, dict):
        return merged
    return list(merged.values())


def _joined(shards: Sequence[RankShard], path: str) -> LazyTensor:
    def find(region: Region, local: LazyTensor) -> StoredPiece:
        return local.chunks[0].find()._replace(region=region)

    first = shards[0]
    chunks = dict[Region, Chunk]()
    mesh_shape = [max(column) + 1 for column in zip(*(shard.coordinate for shard in shards), strict=True)]
    for shard in shards:
        region = region_at(first.shape, mesh_shape, shard.coordinate, shard.placements, (path,))
        local = shard.local
        is_alike = (shard.shape, local.dtype) == (first.shape, first.local.dtype)
        if not is_alike or (region.sizes != local.shape and (region.numel or local.numel)):
            raise ValueError(
                f"the shards of {path} do not make up its shape, as when the last ranks' files are missing"
            )
        if region.numel:
            chunks.setdefault(region, Chunk(region, functools.partial(find, region, local)))
    if sum(region.numel for region in chunks) != math.prod(first.shape):
        raise ValueError(f"the shards of {path} leave a gap")
    return LazyTensor(first.local.dtype, first.shape, list(chunks.values()), first.local.identity)
