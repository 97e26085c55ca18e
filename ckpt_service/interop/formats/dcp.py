"""PyTorch DCP folders: a pickled `.metadata`, and a torch.save blob for each value, and for each chunk or file."""

import functools
import io
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError, DamageError
from ckpt_service.format import Region, StoredPiece
from ckpt_service.format.envelope import natural, parsing
from ckpt_service.format.layout import as_shape
from ckpt_service.interop.formats.files import File
from ckpt_service.interop.formats.lazy import Chunk, Contents, LazyTensor
from ckpt_service.interop.formats.pickles import read_pickle
from ckpt_service.interop.formats.safetensors import is_safetensors, read_with_starts
from ckpt_service.interop.formats.torch_file import read_torch_file
from ckpt_service.storage.stores import Folder, in_parallel

METADATA = ".metadata"


class _Blob(NamedTuple):
    file: File
    offset: int
    length: int

    @property
    def own(self) -> File:
        return self.file.part(self.offset, self.length)

    @property
    def rest(self) -> File:
        return self.file.part(self.offset, self.file.size - self.offset)


def read_dcp(folder: Folder, trust_pickle: bool) -> Contents:
    file = File.at(folder / METADATA)
    file.head()
    metadata = read_pickle(io.BytesIO(file.read(0, file.size)), file.url)
    with parsing(file.url):
        fields = metadata.state
        places = {_address(index.state): info.state for index, info in fields["storage_data"].items()}
        if any(place.get("transform_descriptors") for place in places.values()):
            raise CheckpointError(
                f"{folder.url} was written with a stream transform, such as compression: not supported"
            )
        names = sorted({place["relative_path"] for place in places.values()})
        files = dict(zip(names, in_parallel(file.shard, names), strict=True))
        blobs = {
            address: _Blob(files[place["relative_path"]], natural(place["offset"]), natural(place["length"]))
            for address, place in places.items()
        }
        for whole, offset, length in blobs.values():
            whole.part(offset, length)
        items = fields["state_dict_metadata"]
        plain = [name for name, item in items.items() if item.name.endswith("BytesStorageMetadata")]
        values = dict(
            zip(
                plain,
                in_parallel(lambda name: read_torch_file(blobs[name, None].own, trust_pickle), plain),
                strict=True,
            )
        )
        tree: dict[Any, Any] = {}
        packed = functools.cache(lambda rest: read_with_starts(rest)[0])
        for name, item in items.items():
            *parents, last = (fields.get("planner_data") or {}).get(name, (name,))
            parent = functools.reduce(lambda inner, key: inner.setdefault(key, {}), parents, tree)
            if name in values:
                parent[last] = values[name]
            else:
                parent[last] = _tensor(name, item.state, blobs, packed)
        return Contents(_with_lists(tree, set(map(id, values.values()))), "PyTorch DCP", has_string_keys=True)


def _address(index: dict[str, Any]) -> tuple[str, tuple[int, ...] | None]:
    if index.get("offset") is None:
        return index["fqn"], None
    return index["fqn"], tuple(index["offset"])


def _tensor(
    name: str, fields: dict[str, Any], blobs: dict[Any, _Blob], packed: Callable[[File], dict[str, LazyTensor]]
) -> LazyTensor:
    properties = fields["properties"].state
    if isinstance(properties, dict):
        dtype = properties["dtype"]
    else:
        dtype = properties[0]

    def find(region: Region, blob: _Blob) -> StoredPiece:
        try:
            inner = read_torch_file(blob.own)
        except DamageError:
            # Written as safetensors, all the chunks in a file share one header, to which each of them points.
            if not is_safetensors(blob.rest.head()):
                raise
            inner = packed(blob.rest).get(name)
        if not isinstance(inner, LazyTensor) or (inner.dtype, inner.shape) != (dtype, region.sizes):
            raise DamageError(f"{blob.file.url} is damaged: a chunk of {name} is not what {METADATA} says")
        return inner.chunks[0].find()._replace(region=region)

    chunks = []
    shape = as_shape(fields["size"])
    for chunk in fields["chunks"]:
        region = Region(as_shape(chunk.state["offsets"]), as_shape(chunk.state["sizes"]))
        if any(start + size > bound for start, size, bound in zip(region.starts, region.sizes, shape, strict=True)):
            raise ValueError(f"a chunk of {name} lies outside it")
        if region.numel:
            chunks.append(Chunk(region, functools.cache(functools.partial(find, region, blobs[name, region.starts]))))
    if sum(chunk.region.numel for chunk in chunks) < math.prod(shape):
        raise ValueError(f"the chunks of {name} leave a gap")
    return LazyTensor(dtype, shape, chunks)


def _with_lists(tree: Any, values: set[int]) -> Any:
    """DCP turns the keys of dicts into strings, so numbers in its paths are places in lists."""
    if not isinstance(tree, dict) or id(tree) in values:
        return tree
    items = {key: _with_lists(item, values) for key, item in tree.items()}
    is_list = items and all(type(key) is int for key in items)
    if not is_list:
        return items
    return [items[key] for key in sorted(items)]


def _as_integer(key: Any) -> Any:
    if re.fullmatch(r"-?[0-9]+", str(key)):
        return int(key)
    return key


def with_integer_keys(saved: Any, live: Any, key: Any = None) -> Any:
    """Turn keys back into integers where `live` has such keys. A scheduler's milestones always are."""
    if isinstance(saved, list):
        if isinstance(live, list | tuple) and len(live) == len(saved):
            others = live
        else:
            others = [None] * len(saved)
        return [with_integer_keys(item, other) for item, other in zip(saved, others, strict=True)]
    if not isinstance(saved, dict):
        return saved
    if not isinstance(live, dict):
        live = {}
    if key == "milestones" or (live and all(type(name) is int for name in live)):
        saved = {_as_integer(name): item for name, item in saved.items()}
    items = {name: with_integer_keys(item, live.get(name), name) for name, item in saved.items()}
    if key == "milestones" or isinstance(live, Counter):
        return Counter(items)
    return items
