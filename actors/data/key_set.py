"""A set of keys that is quick to add to and to search. It takes from 2 bits to 16 bytes for a key."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpt_service.actors.data.keys import Keys


class _Run(NamedTuple):
    """Sorted words of a bitmap: bit `b` of `masks[i]` stands for the key `64 * words[i] + b`."""

    words: Keys
    masks: Keys

    def find(self, words: Keys) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Give the index of each word, and whether it is there."""
        at = np.searchsorted(self.words, words).clip(max=len(self.words) - 1)
        return at, self.words[at] == words


class KeySet:
    """Each word is in one run, and each run is over twice as long as the next. Its methods take sorted keys."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def has(self, keys: Keys) -> NDArray[np.bool_]:
        words, bits = _split(keys)
        found = np.zeros(len(keys), bool)
        for run in self._runs:
            at, is_there = run.find(words)
            found |= is_there & (run.masks[at] & bits != 0)
        return found

    def add(self, keys: Keys) -> None:
        if not len(keys):
            return
        words, bits = _split(keys)
        starts = np.flatnonzero(np.append(True, words[1:] != words[:-1]))
        new = _Run(words[starts], np.bitwise_or.reduceat(bits, starts))
        for run in self._runs:
            at, is_there = run.find(new.words)
            run.masks[at[is_there]] |= new.masks[is_there]
            new = _Run(new.words[~is_there], new.masks[~is_there])
        if not len(new.words):
            return
        while self._runs and len(self._runs[-1].words) <= 2 * len(new.words):
            new = _joined(self._runs.pop(), new)
        self._runs.append(new)


def _split(keys: Keys) -> tuple[Keys, Keys]:
    return keys >> np.uint64(6), np.uint64(1) << (keys & np.uint64(63))


def _joined(one: _Run, other: _Run) -> _Run:
    at = np.searchsorted(one.words, other.words)
    return _Run(np.insert(one.words, at, other.words), np.insert(one.masks, at, other.masks))
