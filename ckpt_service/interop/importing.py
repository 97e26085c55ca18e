"""Converting any checkpoint into the first of a new run, with no Ray and in bounded memory."""

import itertools
import time
from contextlib import suppress

import numpy as np

from ckpt_service.errors import CheckpointError, VanishedError, some
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.index import encode_index
from ckpt_service.format.layout import Layout, PackedTable, Table
from ckpt_service.format.manifest import Kind, Manifest
from ckpt_service.format.part import Part, block_bytes_for, block_checksums, data_name, encode_offsets, part_name
from ckpt_service.format.regions import Shape
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.interop.foreign import Foreign
from ckpt_service.interop.streaming import Wanted, aligned, stream
from ckpt_service.memory.arena import BUFFER_BYTES
from ckpt_service.options import Source
from ckpt_service.progress import OnProgress
from ckpt_service.results import CheckpointInfo
from ckpt_service.state.pieces import dtype_named
from ckpt_service.storage import choice
from ckpt_service.storage.location import Location
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.writer import Writer


def import_into(location: Location, saved: Saved, source: Source, on_progress: OnProgress) -> CheckpointInfo:
    if not isinstance(saved, Foreign):
        raise CheckpointError(f"{saved.path} is in our format already: use it as init_from, or copy its folder")
    if saved.objects:
        kinds = some({type(item).__name__ for item in saved.objects})
        raise CheckpointError(f"{saved.path} holds objects that need pickle ({kinds}): choose other keys with --only")
    keys = chosen_keys(saved, source.only)
    run = Run(location.open())
    if next(choice.latest(location, run), None):
        raise CheckpointError(f"{location.url} already has checkpoints: import into a new run")
    writer = Writer.take_over(run)
    attempt = Attempt(writer.next_position(), saved.step if source.start_step is None else source.start_step)
    try:
        return _write(writer, attempt, saved, keys, on_progress)
    except BaseException as error:
        with suppress(CheckpointError):
            writer.abandon(attempt)
        if isinstance(error, VanishedError):
            raise writer.cause_of(error, attempt) from None
        raise


def _write(writer: Writer, attempt: Attempt, saved: Saved, keys: list[str], on_progress: OnProgress) -> CheckpointInfo:
    folder = writer.run.folder_of(attempt)
    infos = {name: info for name, info in saved.tensors.items() if name[0] in keys}
    values = {name: saved.value(name) for name in saved.values if name[0] in keys}
    tensors = aligned([Wanted(name, dtype_named(info.dtype), info.shape) for name, info in infos.items()])
    *offsets, total = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=0)
    block_bytes, checksums = block_bytes_for(total, BUFFER_BYTES), []
    for number, data in enumerate(stream(saved, tensors)):
        checksums.append(block_checksums(data, block_bytes))
        folder.put(data_name(0, number), data)
        on_progress(number * BUFFER_BYTES + len(data), total)
    table = encode_offsets({tensor.name: offset for tensor, offset in zip(tensors, offsets, strict=True)})
    part = Part(total, BUFFER_BYTES, block_bytes, table, values, b"".join(checksums)).encode()
    folder.put(part_name(0), part)

    shapes = {shape: number for number, shape in enumerate(dict.fromkeys(info.shape for info in infos.values()))}
    layout = Layout(
        entries={key: saved.entries[key] for key in keys},
        tensors=infos,
        table_of={name: shapes[info.shape] for name, info in infos.items()},
        tables=[_whole_on_rank_0(shape) for shape in shapes],
        values=dict.fromkeys(values, 0),
        per_rank=frozenset(),
    )
    index = encode_index(layout.encode(), [checksum_of(part)], ())
    manifest = Manifest(
        writer.claim.run_id, attempt.position, attempt.step, Kind.SHARDED, 1, total, {}, time.time(), checksum_of(index)
    )
    writer.commit(attempt, index, manifest)
    return manifest.info(folder.url)


def _whole_on_rank_0(shape: Shape) -> PackedTable:
    sizes = np.array([shape], np.int64)
    return Table(False, (), np.zeros(1, np.int64), np.zeros_like(sizes), sizes).take(sizes.prod(axis=1) > 0).encode()
