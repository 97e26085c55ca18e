"""Safetensors files, and the JSON index of a sharded model."""

import functools
import json
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ckpt_service.errors import CheckpointError, DamageError, abbreviate
from ckpt_service.format import Region, Shape, StoredPiece
from ckpt_service.format.envelope import natural, parsing
from ckpt_service.format.layout import as_shape
from ckpt_service.interop.formats.files import File
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor
from ckpt_service.storage.stores import in_parallel

MAX_HEADER_BYTES = 100_000_000
SHARD_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def read_safetensors(file: File) -> dict[str, LazyTensor]:
    """Read a file of whole tensors."""
    tensors, starts = read_with_starts(file)
    if any(map(any, starts.values())) or (starts and SHARD_FILE.fullmatch(file.place.name)):
        raise CheckpointError(f"{file.url} holds only one rank's shards. Give the folder with the files of all ranks")
    return tensors


def read_shards(files: Sequence[File]) -> dict[str, LazyTensor]:
    """Join the files that DCP's ranks have written. The whole shapes are taken from the shards."""

    def find(region: Region, shard: LazyTensor) -> StoredPiece:
        return shard.chunks[0].find()._replace(region=region)

    dtypes = dict[str, torch.dtype]()
    chunks = dict[str, list[Chunk]]()
    for file, (tensors, starts) in zip(files, in_parallel(read_with_starts, files), strict=True):
        with parsing(file.url):
            for name, shard in tensors.items():
                region = Region(starts[name], shard.shape)
                if dtypes.setdefault(name, shard.dtype) != shard.dtype or len(region.starts) != len(region.sizes):
                    raise ValueError(f"the shards of {name} do not fit together")
                chunks.setdefault(name, []).append(Chunk(region, functools.partial(find, region, shard)))
    joined = {}
    for name, found in chunks.items():
        ends = [map(operator.add, chunk.region.starts, chunk.region.sizes) for chunk in found if chunk.region.numel]
        if ends:
            shape = tuple(map(max, zip(*ends, strict=True)))
        else:
            shape = found[0].region.sizes
        if sum(chunk.region.numel for chunk in found) != math.prod(shape):
            raise DamageError(f"the shards of {name} in {files[0].place.parent.url} leave a gap: a file is missing")
        joined[name] = LazyTensor(dtypes[name], shape, found)
    return joined


def read_with_starts(file: File) -> tuple[dict[str, LazyTensor], dict[str, Shape]]:
    """Read a file's tensors, and where each starts in a larger one if DCP wrote them."""
    length = int.from_bytes(file.read(0, 8), "little")
    tensors = {}
    with parsing(file.url):
        header = json.loads(file.read(8, length))
        listed = json.loads((header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}"))
        starts = {name: as_shape(item["saved_offsets"]) for name, item in listed.items()}
        end_before = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise CheckpointError(f"{name} in {file.url} has the dtype {entry['dtype']}, which is not supported")
            dtype = DTYPES[entry["dtype"]]
            region = Region.whole(as_shape(entry["shape"]))
            start, end = map(natural, entry["data_offsets"])
            if start < end_before or end - start != region.numel * dtype.itemsize:
                raise ValueError(f"the bytes of {name} do not fit its shape, or overlap another's")
            end_before = end
            find = functools.partial(StoredPiece, region, file, 8 + length + start)
            tensors[name] = LazyTensor(dtype, region.sizes, [Chunk(region, find)])
    file.part(8 + length, end_before)
    return tensors, starts


def read_index(file: File, read_shard: Callable[[File], Any]) -> dict[str, Any]:
    """Read the shards that an index lists. They lie beside it, and may be torch.save files too."""
    index = file.json()
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise CheckpointError(f"{file.url} is JSON, but no index of weights: give the checkpoint's folder")

    with parsing(file.url):
        names = sorted(set(index["weight_map"].values()))
        shards = dict(zip(names, in_parallel(lambda name: read_shard(file.shard(name)), names), strict=True))
        if absent := [name for name, shard in index["weight_map"].items() if name not in shards[shard]]:
            raise DamageError(f"{file.url} lists tensors that its shards do not have: {abbreviate(absent)}")
        return {name: shards[shard][name] for name, shard in index["weight_map"].items()}


def encode_header(tensors: Mapping[str, tuple[torch.dtype, Shape]], metadata: Mapping[str, str]) -> bytes:
    """What precedes `tensors`, laid end to end in that order."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        if dtype not in names:
            raise CheckpointError(f"safetensors has no dtype for {name}, which is {dtype}")
        start = end
        end += math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": names[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
