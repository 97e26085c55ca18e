"""A row's key: its id as 64 bits, whatever the id's type."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from ray.data.block import Block, BlockAccessor
from xxhash import xxh3_64_intdigest

from ckpt_service.errors import CheckpointError, abbreviate

Keys = NDArray[np.uint64]

_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# Of an id that Ray generates. The first three name a row group of a Parquet file.
_GENERATED = ("path_prefix", "file_name", "fragment", "row_id")


def keys_of(block: Block, dataset: str, id_column: str) -> Keys:
    """Runs as a task, beside the block. Checkpoints hold these keys, so the key of an id must never change."""
    ids = ids_of(block, dataset, id_column)
    if ids.null_count:
        raise CheckpointError(f"a row of the dataset {dataset!r} has no value in its id column {id_column!r}")
    if pa.types.is_dictionary(ids.type):
        ids = ids.dictionary_decode()
    if isinstance(ids.type, pa.UuidType):
        ids = ids.storage
    if pa.types.is_integer(ids.type):
        return ids.to_numpy().astype(np.uint64)
    if ids.type in _TEXTS or pa.types.is_fixed_size_binary(ids.type):
        return _hashed(ids)
    if pa.types.is_struct(ids.type) and set(_GENERATED) <= set(ids.type.names):
        return _of_generated(ids)
    raise CheckpointError(
        f"the id column {id_column!r} of the dataset {dataset!r} has the type {ids.type}. "
        "Name a column of whole numbers, strings or bytes"
    )


def ids_of(block: Block, dataset: str, id_column: str) -> pa.Array:
    rows: Any = BlockAccessor.for_block(block)
    if id_column not in rows.column_names():
        raise CheckpointError(
            f"the dataset {dataset!r} has no id column {id_column!r}, only {abbreviate(rows.column_names())}. "
            "Each map must pass that column on"
        )
    return BlockAccessor.for_block(rows.select([id_column])).to_arrow().column(0).combine_chunks()


def _hashed(texts: pa.Array) -> Keys:
    values = texts.cast(pa.large_binary()).to_pylist()
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64, len(values))


def _of_generated(ids: pa.Array) -> Keys:
    """The rows of a row group get consecutive keys, which take little room in a record."""
    *parts, row = (pc.struct_field(ids, name) for name in _GENERATED)
    groups = pc.binary_join_element_wise(*(part.cast(pa.string()) for part in parts), "/").dictionary_encode()
    return _hashed(groups.dictionary)[groups.indices.to_numpy()] + row.to_numpy().astype(np.uint64)
