"""Checking one checkpoint for damage: its structure, or every byte. Needs no torch."""

from collections.abc import Callable
from typing import NamedTuple

from ckpt_service.errors import DamageError
from ckpt_service.format.layout import spell
from ckpt_service.format.part import data_name, name_hash, part_name
from ckpt_service.storage.checkpoint import Checkpoint, RankStream
from ckpt_service.storage.store import Folder, in_parallel

_THREADS = 8


class Damage(NamedTuple):
    problem: str  # names the object
    tensors: list[str]  # those with bytes in it


def verify(folder: Folder, every_byte: bool, on_bytes: Callable[[int], None] = lambda _: None) -> list[Damage]:
    """Without `every_byte`, data objects are only checked to be there and of the right size."""
    try:
        checkpoint = Checkpoint(folder)
        placed = checkpoint.pieces_by_rank()
    except DamageError as error:
        return [Damage(str(error), [])]
    found = []
    for rank in range(checkpoint.world_size):
        pieces = placed.get(rank, [])
        try:
            stream = checkpoint.stream(rank)
            extents = []
            for name, nbytes in pieces:
                start = stream.part.offset_of(name_hash(name))
                if start is None or start + nbytes > stream.size:
                    raise DamageError(f"{folder.url_of(part_name(rank))} lacks its piece of {spell(name)}")
                extents.append((start, start + nbytes, spell(name)))
        except DamageError as error:
            found.append(Damage(str(error), [spell(name) for name, _ in pieces]))
        else:
            found += _verify_objects(stream, sorted(extents), every_byte, on_bytes)
    return found


def _verify_objects(
    stream: RankStream, extents: list[tuple[int, int, str]], every_byte: bool, on_bytes: Callable[[int], None]
) -> list[Damage]:
    def check(number: int) -> Damage | None:
        place, start = stream.folder / data_name(stream.rank, number), number * stream.part.object_bytes
        expected = stream.part.size_of(number)
        try:
            if (size := place.store.size(place.path)) != expected:
                raise DamageError(f"{place.url} is damaged: it has {size} bytes, not {expected}")
            if every_byte:
                stream.read_into(start, memoryview(bytearray(expected)))
        except DamageError as error:
            return Damage(str(error), [name for low, high, name in extents if low < start + expected and high > start])
        finally:
            on_bytes(expected)
        return None

    return list(filter(None, in_parallel(check, range(stream.part.objects), _THREADS)))
