"""A reader of whole tensors that follows docs/format.md, and uses nothing of ckpt-service."""

import struct
import zlib

import msgpack
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest


def read_object(file, expected=None):
    data = file.read_bytes()
    magic, checksum, version = struct.unpack_from("<8sQI", data)
    assert (magic, checksum, version) == (b"CKPTSVC\n", xxh3_64_intdigest(data[16:]), 1) and expected in (
        None,
        checksum,
    )
    return msgpack.unpackb(data[20:])


def read_rank(folder, rank, checksum):
    part = read_object(folder / f"rank-{rank:05d}.part", checksum)
    count, block = -(-part["stream_bytes"] // part["object_bytes"]), part["block_bytes"]
    stream = b"".join((folder / f"rank-{rank:05d}-{number:05d}.data").read_bytes() for number in range(count))
    assert b"".join(xxh3_64_digest(stream[at : at + block]) for at in range(0, len(stream), block)) == part["checksums"]
    return stream, dict(struct.iter_unpack("<QQ", part["offsets"]))


def read_tensors(folder):
    """By name, as arrays whose last dimension has the bytes of an element."""
    index = read_object(folder / "index", read_object(folder / "manifest")["index_checksum"])
    ranks = [read_rank(folder, *item) for item in enumerate(np.frombuffer(index["parts"], "<u8").tolist())]
    layout, tensors = msgpack.unpackb(index["layout"]), {}
    for name, _dtype, itemsize, shape, _role, _device, table in layout["tensors"]:
        flat, order, rows, dims, data = layout["tables"][table]
        columns = np.frombuffer(zlib.decompress(data), "<i8").reshape(1 + 2 * dims, rows).cumsum(axis=1)
        order = order or list(range(len(shape)))
        laid = np.zeros([*(shape[dim] for dim in order), itemsize], np.uint8)
        tensors[tuple(name)] = whole = laid.transpose(*np.argsort(order), len(shape))
        for rank, *numbers in reversed(columns.T.tolist()):
            (stream, offsets), starts, sizes = ranks[rank], numbers[:dims], numbers[dims:]
            box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
            target = (laid.reshape(-1, itemsize) if flat else whole)[box]
            at = offsets[xxh3_64_intdigest(msgpack.packb(name))]
            target[...] = np.frombuffer(stream, np.uint8, target.size, at).reshape(target.shape)
    return tensors
