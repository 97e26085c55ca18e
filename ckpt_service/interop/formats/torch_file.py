"""Files written by torch.save, in the zip format and the one before it."""

import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard, _StridedShard

from ckpt_service.errors import CheckpointError, DamageError
from ckpt_service.format import StoredPiece
from ckpt_service.format.envelope import natural, parsing
from ckpt_service.format.layout import as_shape
from ckpt_service.format.regions import Region, extent
from ckpt_service.interop.formats.files import File
from ckpt_service.interop.formats.lazy import Chunk, LazyTensor, RankShard, Unbuilt
from ckpt_service.interop.formats.pickles import Builder, read_pickle

_ZIP = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# Views can repeat their storage any number of times.
_VIEWS_PER_BYTE = 16
_FREE_VIEW_BYTES = 256 << 20
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
}


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int


def is_torch_file(head: bytes) -> bool:
    return head.startswith(_ZIP) or (head.startswith(b"\x80") and _OLD_MAGIC in head[:24])


def read_torch_file(file: File, trust_pickle: bool = False) -> Any:
    """Reads only the file's metadata, unless `trust_pickle` hands all of it to torch.load."""
    head = file.head()
    if not is_torch_file(head):
        raise DamageError(f"{file.url} was not written by torch.save: it starts with {head[:12]!r}")
    if trust_pickle:
        return _read_trusted(file)
    if head.startswith(_ZIP):
        return _read_zip(file)
    return _read_old(file)


def _read_zip(file: File) -> Any:
    try:
        archive = zipfile.ZipFile(file.open())
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in records or "constants.pkl" in records:
            kind = "zip file of something else"
            if "data.pkl" in records:
                kind = "TorchScript archive: save its state_dict() instead"
            raise CheckpointError(f"{file.url} is a {kind}")
        if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
            raise CheckpointError(f"{file.url} was compressed after torch.save wrote it. Load it and save it again")
    except (zipfile.BadZipFile, struct.error, OSError, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise DamageError(f"{file.url} is truncated or damaged: {error}") from None

    @functools.cache
    def start_of(name: str, nbytes: int) -> int:
        info = records.get(name)
        if info is None or info.file_size < nbytes:
            raise DamageError(f"{file.url} is damaged: it lacks its record {name}")
        header = read(info.header_offset, 30)
        if not header.startswith(_ZIP):
            raise DamageError(f"{file.url} is damaged: its record {name} is not where it should be")
        start = info.header_offset + 30 + sum(struct.unpack_from("<HH", header, 26))
        file.part(start, nbytes)
        return start

    def record(name: str) -> bytes:
        info = records[name]
        data = read(start_of(name, info.file_size), info.file_size)
        # After set_crc32_options(False) it is 0, which zipfile would refuse.
        if info.CRC not in (0, zlib.crc32(data)):
            raise DamageError(f"{file.url} is damaged: its record {name} fails its checksum")
        return data

    def read(offset: int, size: int) -> bytes:
        if 0 <= offset <= len(opening) - size:
            return opening[offset : offset + size]
        return file.read(offset, size)

    # That has all of a DCP chunk's records, in one request.
    opening = file.read(0, min(file.size, 4096))
    if "byteorder" in records and record("byteorder") != b"little":
        raise CheckpointError(f"{file.url} was written on a big-endian machine, which is not supported")
    builders = _builders(file, lambda storage: start_of(f"data/{storage.key}", storage.nbytes), {})
    return read_pickle(io.BytesIO(record("data.pkl")), file.url, builders)


def _read_old(file: File) -> Any:
    """Three small pickles, the object, the order of its storages, and then each one after its length."""
    storages: dict[str, _Storage] = {}
    starts: dict[str, int] = {}
    with file.open(1 << 20) as stream, parsing(file.url):
        _, _, system = (read_pickle(stream, file.url) for _ in range(3))
        if not system["little_endian"]:
            raise CheckpointError(f"{file.url} was written on a big-endian machine, which is not supported")
        tree = read_pickle(stream, file.url, _builders(file, lambda storage: starts[storage.key], storages))
        keys = read_pickle(stream, file.url)
        at = stream.tell()
        for key in keys:
            starts[key] = at + 8
            at = starts[key] + storages[key].nbytes
        if starts.keys() != storages.keys():
            raise ValueError("it does not list all its storages")
    file.part(0, at)
    return tree


def _builders(file: File, start_of: Callable[[_Storage], int], storages: dict[str, _Storage]) -> dict[str, Builder]:
    views: set[object] = set()
    viewed_bytes = 0

    def storage(args: tuple[Any, ...], _: Any) -> Any:
        kind, owner, key, _, numel, *view = args[0]
        if kind != "storage" or any(view):
            raise ValueError("it refers to something other than a whole storage")
        if type(key) is not str:
            raise ValueError("a storage has no name")
        name = owner.name.rpartition(".")[2].removesuffix("Storage")
        # The older format needs the size of a quantized one too, to find those after it.
        quantized = torch.int32 if name == "QInt32" else torch.uint8
        dtype = _STORAGES.get(name, quantized)
        held = storages.setdefault(key, _Storage(key, dtype, natural(numel) * dtype.itemsize))
        if name in _STORAGES:
            return held
        return Unbuilt(owner.name)

    def tensor(held: Any, offset: int, sizes: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Any:
        if not isinstance(held, _Storage) or (flags and any(flags.values())):
            return Unbuilt("a quantized or conjugated tensor")
        dtype = dtype or held.dtype
        shape = as_shape(sizes)
        strides = tuple(map(natural, strides))
        region = Region.whole(shape)
        if region.numel and (natural(offset) + extent(shape, strides)) * dtype.itemsize > held.nbytes:
            raise ValueError("a tensor lies outside its storage")
        identity = None
        if region.numel:
            identity = (file, held.key, offset, shape, strides)
        nonlocal viewed_bytes
        if identity not in views:
            viewed_bytes += region.numel * dtype.itemsize
        views.add(identity)
        if viewed_bytes > _FREE_VIEW_BYTES + _VIEWS_PER_BYTE * file.size:
            raise ValueError(f"its tensors are past the limit of {_VIEWS_PER_BYTE} times its size, and 256 MiB more")
        chunk = Chunk(region, lambda: StoredPiece(region, file, start_of(held) + offset * dtype.itemsize, strides))
        return LazyTensor(dtype, shape, [chunk], identity)

    builders: dict[str, Builder] = {
        ".persistent": storage,
        "torch._utils._rebuild_tensor": lambda args, _: tensor(*args[:4]),
        "torch._utils._rebuild_tensor_v2": lambda args, _: tensor(args[0], args[1], args[2], args[3], None, *args[6:7]),
        "torch._utils._rebuild_tensor_v3": lambda args, _: tensor(*args[:4], *args[6:8]),
        "torch._utils._rebuild_parameter": lambda args, _: args[0],
        "torch._utils._rebuild_parameter_with_state": lambda args, _: args[0],
    }

    def with_attributes(args: tuple[Any, ...], _: Any) -> Any:
        """Rebuild a tensor that has Python attributes, or is of a subclass."""
        rebuild, kind, inner, state = args
        if kind.name.endswith(".DTensor") and isinstance(state[1]["_local_tensor"], LazyTensor):
            spec = state[1]["_spec"].state
            coordinate = spec["mesh"].state["_coordinate_on_dim"]
            placements = map(_placement, spec["placements"])
            return RankShard.of(inner[2], state[1]["_local_tensor"], coordinate, list(placements))
        if rebuild.name in builders:
            return builders[rebuild.name](inner, None)
        return Unbuilt(kind.name)

    return builders | {"torch._tensor._rebuild_from_type_v2": with_attributes}


def _placement(record: Unbuilt) -> Placement:
    kind = record.name.rpartition(".")[2]
    if kind == "_StridedShard":
        return _StridedShard(natural(record.state["dim"]), split_factor=natural(record.state["split_factor"]))
    if kind == "Shard":
        return Shard(natural(record.state["dim"]))
    if kind == "Replicate":
        return Replicate()
    return Partial()


def _read_trusted(file: File) -> Any:
    try:
        with file.open(8 << 20) as stream:
            return _made_lazy(torch.load(stream, "cpu", weights_only=False))
    except CheckpointError:
        raise
    except Exception as error:  # the file's own code has run
        raise CheckpointError(f"torch.load cannot read {file.url}: {type(error).__name__}: {error}") from error


def _made_lazy(value: Any) -> Any:
    if isinstance(value, nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        value = value.state_dict()
    if isinstance(value, DTensor):
        local = LazyTensor.of(value._local_tensor)
        mesh = value.device_mesh
        return RankShard.of(value.shape, local, mesh.get_coordinate(), value.placements)
    if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_quantized:
        return LazyTensor.of(value)
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _made_lazy(item)
    if type(value) not in (list, tuple):
        return value
    return type(value)(map(_made_lazy, value))
