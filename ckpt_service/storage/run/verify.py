"""Looking for damage in a checkpoint, in its structure or in every byte, and in the rest of a run. Needs no torch."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckpt_service.errors import DamageError
from ckpt_service.format import Name, Role, format_name
from ckpt_service.format.envelope import parsing, unseal
from ckpt_service.format.index import INDEX
from ckpt_service.format.layout import Table, TensorInfo
from ckpt_service.format.part import data_name, part_name
from ckpt_service.storage.run import pins, pointers
from ckpt_service.storage.run.checkpoint import Checkpoint, Extent, RankStream
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.run.standing import set_damaged
from ckpt_service.storage.run.writer import PROBE, Claim
from ckpt_service.storage.stores import Folder, in_parallel

_THREADS = 8
MAX_REPORTS = 100


class Damage(NamedTuple):
    problem: str  # names the object
    tensors: list[str]  # those with bytes in it


# What was found in each data object, by URL, so that a base which many checkpoints share is read once.
Checked = dict[str, str | None]


def verify(
    checkpoint: Checkpoint | Folder,
    every_byte: bool,
    on_bytes: Callable[[int], None] = lambda _: None,
    checked: Checked | None = None,
) -> list[Damage]:
    """Find the damage in a checkpoint, and in what it needs of its base.

    Without `every_byte`, data objects are only checked for their sizes.
    """
    if checked is None:
        checked = {}
    try:
        if isinstance(checkpoint, Folder):
            checkpoint = Checkpoint(checkpoint)
        for table, tensors in checkpoint.spreads():
            _check_table(checkpoint, table, tensors)
        base = None
        if checkpoint.manifest.base:
            base = checkpoint.base
    except DamageError as error:
        return [Damage(str(error), [])]
    found: list[Damage] = []
    for rank in range(checkpoint.world_size):
        pieces = checkpoint.pieces_of(rank)
        try:
            own = checkpoint.stream(rank)
            extents = [checkpoint.extent(rank, *piece) for piece in pieces]
            for stream in dict.fromkeys([own, *(extent.stream for extent in extents)]):
                held = _apart([extent for extent in extents if extent.stream is stream and extent.end > extent.start])
                damage = _verify_objects(stream, held, stream is own, every_byte, on_bytes, checked)
                whose = ""
                if base and stream is not own:
                    whose = f"its base {base.path} is not sound: "
                found += [Damage(whose + problem, tensors) for problem, tensors in damage]
        except DamageError as error:
            found.append(Damage(str(error), [format_name(name) for name, _, _ in pieces]))
        checkpoint.forget(rank)
        if len(found) >= MAX_REPORTS:
            return [*found[:MAX_REPORTS], Damage(f"the check was stopped after {MAX_REPORTS} damaged objects", [])]
    return found


def verify_and_mark(
    folder: Folder,
    every_byte: bool = True,
    on_bytes: Callable[[int], None] = lambda _: None,
    checked: Checked | None = None,
) -> list[Damage]:
    """Verify a checkpoint, and let its run know. One that has been repaired is good again once every byte is read."""
    found = verify(folder, every_byte, on_bytes, checked)
    if found or every_byte:
        set_damaged(folder, bool(found))
    return found


def verify_run(run: Run, settling_s: float) -> list[Damage]:
    """Find damage outside a run's checkpoints. It counts if it is still there after `settling_s`."""
    if found := set(_problems_of(run)):
        time.sleep(settling_s)
        found.intersection_update(_problems_of(run))
    return [Damage(problem, []) for problem in sorted(found)]


def _problems_of(run: Run) -> Iterator[str]:
    attempts = run.attempts()
    for _, _, error in run.heads.damaged():
        yield f"{error}. If its other copy is sound, prune mends it"
    reads: list[Callable[[], object]] = [
        functools.partial((run.folder / pointers.POINTERS / attempt.name).read, pointers.POINTER, unseal)
        for attempt in pointers.attempts(run)
        if run.is_committed(attempt)
    ]
    reads += [functools.partial(_check_pin, run, attempt) for attempt in pins.attempts(run)]
    reads.append(lambda: _check_claims(run, [attempt.position.epoch for attempt in attempts]))
    for read in reads:
        try:
            read()
        except DamageError as error:
            yield str(error)


def _check_pin(run: Run, attempt: Attempt) -> None:
    if not run.is_committed(attempt):
        raise DamageError(
            f"{run.folder_of(attempt).url} is pinned, but is gone. Put back a copy, or unpin step {attempt.step}"
        )
    try:
        pins.read(run, attempt)
    except DamageError as error:
        raise DamageError(f"{error}. It still counts: pin step {attempt.step} again, with its reason") from None


def _check_claims(run: Run, used: list[int]) -> None:
    # Checkpoints that were only copied here have none.
    if PROBE in run.epochs.names():
        newest = max([*used, *(position.epoch for position in run.heads.positions())], default=0)
        epochs = sorted({*run.claimed_epochs(), newest} - {0})
        for claim in in_parallel(functools.partial(Claim.read, run), epochs):
            if claim.previous and claim.previous not in epochs:
                Claim.read(run, claim.previous)


def _check_table(checkpoint: Checkpoint, table: Table, tensors: list[tuple[Name, TensorInfo]]) -> None:
    forms = {
        (info.shape, checkpoint.has_copies(name), checkpoint.is_whole(name, info)): name
        for name, info in tensors
        if info.role is not Role.BOUND
    }
    with parsing(checkpoint.folder.url_of(INDEX)):
        for (shape, has_copies, is_whole), name in forms.items():
            table.check_within(shape)
            if not is_whole or 0 in shape:
                continue
            distinct = table
            if has_copies:
                distinct = table.take(table.distinct())
            if not distinct.tiles(shape):
                raise ValueError(f"the pieces of {format_name(name)} overlap or leave a gap")


def _apart(extents: list[Extent]) -> list[Extent]:
    """Sort the extents of one stream, and check that none overlaps another."""
    extents = sorted(extents, key=lambda extent: extent.start)
    for first, second in itertools.pairwise(extents):
        if second.start < first.end:
            url = first.stream.folder.url_of(part_name(first.stream.rank))
            names = (first.name, second.name)
            raise DamageError(f"{url} is malformed: its pieces of {' and '.join(map(format_name, names))} overlap")
    return extents


def _verify_objects(
    stream: RankStream,
    extents: list[Extent],
    takes_all: bool,
    every_byte: bool,
    on_bytes: Callable[[int], None],
    checked: Checked,
) -> list[Damage]:
    """Check the objects that hold `extents`, or else all."""
    part = stream.part
    holders: dict[int, list[str]] = {number: [] for number in range(part.object_count) if takes_all}
    for extent in extents:
        for number in range(part.object_at(extent.start), part.object_at(extent.end - 1) + 1):
            holders.setdefault(number, []).append(format_name(extent.name))

    def check(number: int) -> Damage | None:
        place = stream.folder / data_name(stream.rank, number)
        expected = part.size_of(number)
        if place.url not in checked:
            try:
                stream.check_size(number)
                if every_byte:
                    stream.read(*part.span_of(number))
                checked[place.url] = None
            except DamageError as error:
                checked[place.url] = str(error)
            on_bytes(expected)
        if problem := checked[place.url]:
            return Damage(problem, holders[number])
        return None

    found: list[Damage] = []
    numbers = sorted(holders)
    for first in range(0, len(numbers), 1024):
        if len(found) < MAX_REPORTS:
            found += filter(None, in_parallel(check, numbers[first : first + 1024], _THREADS))
    return found
