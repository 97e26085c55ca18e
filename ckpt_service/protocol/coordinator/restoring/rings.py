"""Seating the ranks that are about to read the same bytes in rings, in which each reads a share."""

import math
from collections.abc import Sequence

import numpy as np

from ckpt_service.protocol.messages.restoring import Seat, Wants

# The last rank waits for a hop through each of the others, and must not take that for silence.
MAX_RING = 512


def seats_for(wants: Sequence[Wants | None], nodes: Sequence[str]) -> list[list[Seat]]:
    """Give each rank's seats. A node's ranks sit side by side, so that the bytes enter it only once."""
    inlets = {rank: wanted.inlet for rank, wanted in enumerate(wants) if wanted}
    # Replicas nearly always want all the same, so the work is for each kind of rank and not for each rank.
    kinds: dict[bytes, list[int]] = {}
    for rank, wanted in enumerate(wants):
        if wanted:
            kinds.setdefault(wanted.keys, []).append(rank)
    ranks_of = list(kinds.values())
    seats: list[list[Seat]] = [[] for _ in wants]
    for readers, keys in _keys_by_readers(list(kinds)).items():
        ranks = sorted((rank for kind in readers for rank in ranks_of[kind]), key=lambda rank: (nodes[rank], rank))
        if len(ranks) == 1:
            continue
        packed = np.array(keys, np.uint64).tobytes()
        for ring in map(np.ndarray.tolist, np.array_split(ranks, math.ceil(len(ranks) / MAX_RING))):
            for position, rank in enumerate(ring):
                successor = ring[(position + 1) % len(ring)]
                seats[rank].append(Seat(packed, position, len(ring), inlets[successor]))
    return seats


def _keys_by_readers(kinds: list[bytes]) -> dict[tuple[int, ...], list[int]]:
    readers: dict[int, list[int]] = {}
    for number, keys in enumerate(kinds):
        for key in np.frombuffer(keys, np.uint64).tolist():
            readers.setdefault(key, []).append(number)
    grouped: dict[tuple[int, ...], list[int]] = {}
    for key, numbers in readers.items():
        grouped.setdefault(tuple(numbers), []).append(key)
    return grouped
