"""Looking for damage in a checkpoint, in its structure or in every byte, and in the rest of a run. Needs no torch."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ckpt_service.errors import DamageError
from ckpt_service.format import MANIFEST, Kind, Name, Role, format_name
from ckpt_service.format.envelope import parsing, unseal
from ckpt_service.format.index import INDEX
from ckpt_service.format.part import data_name, name_hash, part_name
from ckpt_service.format.regions import Ints
from ckpt_service.storage.run import pointers
from ckpt_service.storage.run.checkpoint import Checkpoint, RankStream
from ckpt_service.storage.run.marks import Marks, Purpose
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.run.writer import PROBE, Claim
from ckpt_service.storage.stores import Folder, in_parallel

_THREADS = 8
MAX_REPORTS = 100


class Damage(NamedTuple):
    problem: str  # names the object
    tensors: list[str]  # those with bytes in it


class _Spread(NamedTuple):
    """Tensors that share a table."""

    names: list[Name]
    ranks: Ints
    numels: Ints


def verify(folder: Folder, every_byte: bool, on_bytes: Callable[[int], None] = lambda _: None) -> list[Damage]:
    """Find the damage in a checkpoint. Without `every_byte`, data objects are only checked for their sizes."""
    try:
        checkpoint = Checkpoint(folder)
        spreads = [_checked_spread(checkpoint, names) for names in checkpoint.names_by_table()]
    except DamageError as error:
        return [Damage(str(error), [])]
    found: list[Damage] = []
    for rank in range(checkpoint.world_size):
        pieces = _pieces_of(checkpoint, spreads, rank)
        try:
            stream = checkpoint.stream(rank)
            found += _verify_objects(stream, _extents(stream, pieces), every_byte, on_bytes)
        except DamageError as error:
            found.append(Damage(str(error), [format_name(name) for name, _ in pieces]))
        checkpoint.forget(rank)
        if len(found) >= MAX_REPORTS:
            return [*found[:MAX_REPORTS], Damage(f"the check was stopped after {MAX_REPORTS} damaged objects", [])]
    return found


def verify_run(run: Run, settling_s: float) -> list[Damage]:
    """Find damage outside a run's checkpoints. It counts if it is still there after `settling_s`."""
    if found := set(_problems_of(run)):
        time.sleep(settling_s)
        found.intersection_update(_problems_of(run))
    return [Damage(problem, []) for problem in sorted(found)]


def _problems_of(run: Run) -> Iterator[str]:
    attempts, withdrawn = run.attempts(), Marks(run).on(Purpose.DELETING)
    for attempt in attempts:
        folder = run.folder_of(attempt)
        if attempt not in withdrawn and not run.is_committed(attempt) and INDEX in folder.names():
            yield f"{folder.url_of(MANIFEST)} is missing: it was deleted, or its commit failed. See prune"
    for _, _, error in run.heads.damaged():
        yield f"{error}. If its other copy is sound, prune mends it"
    reads: list[Callable[[], object]] = [
        functools.partial((run.folder / pointers.POINTERS / attempt.name).read, pointers.POINTER, unseal)
        for attempt in pointers.attempts(run)
        if run.is_committed(attempt)
    ]
    reads.append(lambda: _check_claims(run, [attempt.position.epoch for attempt in attempts]))
    for read in reads:
        try:
            read()
        except DamageError as error:
            yield str(error)


def _check_claims(run: Run, used: list[int]) -> None:
    # Checkpoints that were only copied here have none.
    if PROBE in run.epochs.names():
        newest = max([*used, *(position.epoch for position in run.heads.positions())], default=0)
        epochs = sorted({*run.claimed_epochs(), newest} - {0})
        for claim in in_parallel(functools.partial(Claim.read, run), epochs):
            if claim.previous and claim.previous not in epochs:
                Claim.read(run, claim.previous)


def _checked_spread(checkpoint: Checkpoint, names: list[Name]) -> _Spread:
    table = checkpoint.table_of(names[0])
    shapes = {info.shape: name for name in names if (info := checkpoint.tensors[name]).role is not Role.BOUND}
    with parsing(checkpoint.folder.url_of(INDEX)):
        for shape, name in shapes.items():
            table.check_within(shape)
            if not (table.distinct() if checkpoint.manifest.kind is Kind.LOCAL else table).tiles(shape):
                raise ValueError(f"the pieces of {format_name(name)} overlap or leave a gap")
    return _Spread(names, table.ranks, table.sizes.prod(axis=1))


def _pieces_of(checkpoint: Checkpoint, spreads: list[_Spread], rank: int) -> list[tuple[Name, int]]:
    """Each one's name and bytes."""
    return [
        (name, int(spread.numels[row]) * checkpoint.tensors[name].itemsize)
        for spread in spreads
        for row in np.flatnonzero(spread.ranks == rank)
        for name in spread.names
    ]


def _extents(stream: RankStream, pieces: list[tuple[Name, int]]) -> list[tuple[int, int, Name]]:
    url, extents = stream.folder.url_of(part_name(stream.rank)), []
    for name, nbytes in pieces:
        start = stream.part.offset_of(name_hash(name))
        if start is None or start + nbytes > stream.size:
            raise DamageError(f"{url} lacks its piece of {format_name(name)}")
        extents += [(start, start + nbytes, name)] if nbytes else []
    extents.sort()
    for (_, end, first), (start, _, second) in itertools.pairwise(extents):
        if start < end:
            raise DamageError(
                f"{url} is malformed: its pieces of {format_name(first)} and {format_name(second)} overlap"
            )
    return extents


def _verify_objects(
    stream: RankStream, extents: list[tuple[int, int, Name]], every_byte: bool, on_bytes: Callable[[int], None]
) -> list[Damage]:
    found: dict[int, Damage] = {}

    def check(number: int) -> None:
        place, start = stream.folder / data_name(stream.rank, number), number * stream.part.object_bytes
        expected = stream.part.size_of(number)
        try:
            if (size := place.store.size(place.path)) != expected:
                raise DamageError(f"{place.url} is damaged: it has {size} bytes, not {expected}")
            if every_byte:
                stream.read_into(start, memoryview(bytearray(expected)))
        except DamageError as error:
            held = [format_name(name) for low, high, name in extents if low < start + expected and high > start]
            found[number] = Damage(str(error), held)
        on_bytes(expected)

    for first in range(0, stream.part.objects, 1024):
        if len(found) < MAX_REPORTS:
            in_parallel(check, range(first, min(first + 1024, stream.part.objects)), _THREADS)
    return [found[number] for number in sorted(found)]
