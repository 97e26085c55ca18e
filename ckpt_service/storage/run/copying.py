"""Writing a checkpoint from bytes that are read on demand, and so copying one between stores. Needs no torch."""

import bisect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ckpt_service.errors import CheckpointError, DamageError, StorageError
from ckpt_service.format import MANIFEST, Name
from ckpt_service.format.blocks import BLOCK_BYTES, edges_of
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.index import INDEX
from ckpt_service.format.part import MAX_OBJECT_BYTES, RankPart, data_name, part_name
from ckpt_service.progress import OnProgress, Tally
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run.checkpoint import Checkpoint, Extent
from ckpt_service.storage.run.run import our_files, place_of
from ckpt_service.storage.run.verify import verify
from ckpt_service.storage.stores import Folder, in_parallel

# Each holds two objects' worth of memory.
_THREADS = 4
# A file by which a folder is known to hold an unfinished copy, and nothing that is the only one of its kind.
UNDER_WAY = "copy-under-way"
_UNDER_WAY = re.compile(rf"{UNDER_WAY}|\.{UNDER_WAY}\.[0-9a-f]{{32}}\.tmp")


def write_rank(
    folder: Folder,
    rank: int,
    pieces: Sequence[tuple[int, int]],
    values: dict[Name, bytes],
    fill: Callable[[int, memoryview], None],
    threads: int = 1,
) -> int:
    """Store a rank's data and part, and return the part's checksum.

    `pieces` has the key and the size of each. `fill` is given an offset of the stream, and a buffer for its bytes.
    """
    keys = np.array([key for key, _ in pieces], np.uint64)
    sizes = np.array([size for _, size in pieces], np.int64)
    part = replace(RankPart.plan(keys, sizes, BLOCK_BYTES, MAX_OBJECT_BYTES), values=values)

    def put(number: int) -> None:
        start, end = part.span_of(number)
        data = np.empty(end - start, np.uint8).data
        fill(start, data)
        part.checksums[part.blocks_in(start, end)] = part.hash(start, data)
        folder.put(data_name(rank, number), data)

    in_parallel(put, range(part.object_count), threads)
    sealed = part.encode()
    folder.put(part_name(rank), sealed)
    return checksum_of(sealed)


def copy_checkpoint(source: Checkpoint, folder: Folder, on_progress: OnProgress | None = None) -> CheckpointInfo:
    """Copy a checkpoint, with all that it takes from its base, into an empty folder.

    The copy is read back before it gets its manifest. A failure leaves nothing behind. What a copy that was killed has
    left is replaced, and one that is there already is only checked.
    """
    place = place_of(folder)
    own = source.manifest.attempt
    if place and place[1] != own:
        raise CheckpointError(f"in a run a checkpoint keeps its name: copy it to {folder.parent.url_of(own.name)}")
    names = folder.names()
    left_over = set(filter(_UNDER_WAY.fullmatch, names))
    if MANIFEST in names:
        found = Checkpoint(folder)
        if _is_copy_of(found, source):
            _check_earlier_copy(found, on_progress)
            folder.delete(sorted(left_over))
            return found.manifest.info(folder.url)
    if UNDER_WAY in left_over:
        left_over.update(our_files(folder))
    if set(names) - left_over:
        raise CheckpointError(f"{folder.url} is not empty: give the copy a folder of its own")
    if damage := verify(source, every_byte=False):
        raise DamageError(damage[0].problem)
    tally = Tally(2 * source.manifest.whole_bytes, on_progress)
    try:
        folder.put(UNDER_WAY, b"")
        folder.delete(set(names) - {UNDER_WAY})
        checksums, sizes = zip(
            *(_copy_rank(source, rank, folder, tally) for rank in range(source.world_size)), strict=True
        )
        index = source.reindexed(checksums)
        folder.put(INDEX, index)
        manifest = replace(source.manifest, nbytes=sum(sizes), index_checksum=checksum_of(index), base=None)
        if damage := verify(Checkpoint(folder, manifest=manifest), True, tally.add):
            raise StorageError(f"the copy does not read back as it was written: {damage[0].problem}")
        if not folder.create(MANIFEST, manifest.encode()):
            raise StorageError(f"{folder.url} already has another manifest")
    except BaseException:
        with suppress(CheckpointError):
            if MANIFEST not in folder.names():
                folder.delete(our_files(folder))
                folder.delete([UNDER_WAY])
                folder.store.remove_empty(folder.path)
        raise
    folder.delete([UNDER_WAY])
    return manifest.info(folder.url)


def _check_earlier_copy(copy: Checkpoint, on_progress: OnProgress | None) -> None:
    tally = Tally(copy.manifest.whole_bytes, on_progress)
    if damage := verify(copy, True, tally.add):
        raise CheckpointError(f"the copy that is there is damaged, so delete it and copy again: {damage[0].problem}")


def _is_copy_of(found: Checkpoint, source: Checkpoint) -> bool:
    first = found.manifest
    second = source.manifest
    is_same = (first.run_id, first.attempt, first.created_at) == (second.run_id, second.attempt, second.created_at)
    return is_same and first.base is None


def _copy_rank(source: Checkpoint, rank: int, folder: Folder, tally: Tally) -> tuple[int, int]:
    """Return the checksum of the new part, and the length of its stream."""
    own = source.stream(rank)
    extents = [source.extent(rank, *piece) for piece in source.pieces_of(rank)]
    extents.sort(key=lambda extent: (extent.stream is own, extent.start))
    runs: list[Extent] = []  # neighbours are read together
    for extent in extents:
        if runs and runs[-1].stream is extent.stream and runs[-1].end == extent.start:
            runs[-1] = runs[-1]._replace(end=extent.end)
        elif extent.end > extent.start:
            runs.append(extent)
    edges = edges_of([run.end - run.start for run in runs]).tolist()

    def fill(offset: int, into: memoryview) -> None:
        end = offset + len(into)
        for at in range(bisect.bisect_right(edges, offset) - 1, bisect.bisect_left(edges, end)):
            low = max(offset, edges[at])
            high = min(end, edges[at + 1])
            shift = runs[at].start - edges[at]
            into[low - offset : high - offset] = runs[at].stream.read(low + shift, high + shift)
        tally.add(len(into))

    pieces = [(extent.key, extent.end - extent.start) for extent in extents]
    checksum = write_rank(folder, rank, pieces, own.part.values, fill, _THREADS)
    source.forget(rank)
    return checksum, edges[-1]
