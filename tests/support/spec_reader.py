"""A reader of whole tensors that follows docs/format.md, and uses nothing of ckpt-service."""

import itertools
import struct
import zlib

import msgpack
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest


def read_object(file, expected=None):
    data = file.read_bytes()
    magic, checksum, version = struct.unpack_from("<8sQI", data)
    assert (magic, checksum) == (b"CKPTSVC\n", xxh3_64_intdigest(data[16:])) and version in (1, 2, 3)
    assert expected in (None, checksum)
    return msgpack.unpackb(data[20:]) | {"version": version}


def numbers(data):
    return np.frombuffer(data, "<u8").tolist()


def read_rank(folder, rank, checksum):
    """Each piece of the rank's own stream by its key, as a view that starts with it, and the keys that it inherits."""
    part = read_object(folder / f"rank-{rank:05d}.part", checksum)
    block, is_old = part["block_bytes"], part["version"] == 1
    count = -(-part["stream_bytes"] // part["object_bytes"]) if is_old else len(numbers(part["objects"]))
    stream = memoryview(b"".join((folder / f"rank-{rank:05d}-{at:05d}.data").read_bytes() for at in range(count)))
    if is_old:
        blocks = (stream[at : at + block] for at in range(0, len(stream), block))
        assert b"".join(map(xxh3_64_digest, blocks)) == part["checksums"]
        return {key: stream[offset:] for key, offset in struct.iter_unpack("<QQ", part["offsets"])}, []
    edges = itertools.accumulate(numbers(part["sizes"]), initial=0)
    pieces = [stream[start:end] for start, end in itertools.pairwise(edges)]
    blocks = (bytes(piece[at : at + block]) for piece in pieces for at in range(0, len(piece), block))
    assert [xxh3_64_intdigest(data + bytes(-len(data) % 1024)) for data in blocks] == numbers(part["checksums"])
    return dict(zip(numbers(part["keys"]), pieces, strict=True)), numbers(part["inherited"])


def read_pieces(folder, index_checksum=None):
    """The layout, and each rank's pieces."""
    manifest = read_object(folder / "manifest")
    assert index_checksum in (None, manifest["index_checksum"])
    index = read_object(folder / "index", manifest["index_checksum"])
    ranks = [read_rank(folder, *item) for item in enumerate(numbers(index["parts"]))]
    if manifest.get("base"):
        ((epoch, sequence), step), checksum, _ = manifest["base"]
        _, in_base = read_pieces(folder.with_name(f"{epoch:06d}-{sequence:06d}-step-{step}"), checksum)
        for (pieces, inherited), held in zip(ranks, in_base, strict=True):
            pieces.update({key: held[key] for key in inherited})
    return msgpack.unpackb(index["layout"]), [pieces for pieces, _ in ranks]


def read_tensors(folder):
    """By name, as arrays whose last dimension has the bytes of an element."""
    (layout, pieces), tensors = read_pieces(folder), {}
    for name, _dtype, itemsize, shape, _role, _device, table, *_order in layout["tensors"]:
        flat, order, rows, dims, data = layout["tables"][table]
        columns = np.frombuffer(zlib.decompress(data), "<i8").reshape(1 + 2 * dims, rows).cumsum(axis=1)
        order, ranks = order or list(range(len(shape))), columns[0].tolist()
        laid = np.zeros([*(shape[dim] for dim in order), itemsize], np.uint8)
        tensors[tuple(name)] = whole = laid.transpose(*np.argsort(order), len(shape))
        for row, (rank, *place) in reversed(list(enumerate(columns.T.tolist()))):
            box = tuple(slice(start, start + size) for start, size in zip(place[:dims], place[dims:], strict=True))
            target = (laid.reshape(-1, itemsize) if flat else whole)[box]
            key = xxh3_64_intdigest(msgpack.packb(name), seed=row - ranks.index(rank))
            target[...] = np.frombuffer(pieces[rank][key], np.uint8, target.size).reshape(target.shape)
    return tensors
