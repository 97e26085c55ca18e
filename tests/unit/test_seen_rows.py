"""The parts of a dataset shard that need no cluster: keys, their sets and records, and the split among the ranks."""

import uuid
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from ckpt_service import CheckpointError
from ckpt_service.actors.data import record
from ckpt_service.actors.data.key_set import KeySet
from ckpt_service.actors.data.keys import keys_of
from ckpt_service.actors.data.record import Record, keys_in
from ckpt_service.actors.data.split import Batching, Split
from ckpt_service.actors.data.unseen import Portion

COUNT = 60_000
KINDS = {
    "in order": lambda draw: np.arange(COUNT, dtype=np.uint64),
    "shuffled": lambda draw: draw.permutation(4 * COUNT)[:COUNT].astype(np.uint64),
    "hashed": lambda draw: np.append(draw.integers(1, 2**64 - 1, COUNT, np.uint64), np.uint64([0, 2**64 - 1])),
}


def keys(ids):
    return keys_of(pa.table({"id": ids}), "train", "id").tolist()


def held(seen):
    return np.sort(np.concatenate([keys_in(page) for pages in seen.pages() for page in pages]))


def test_the_key_of_an_id_is_that_which_checkpoints_hold_whatever_its_type():
    assert keys(pa.array([0, 7, -1], pa.int8())) == keys(pa.array([0, 7, 2**64 - 1], pa.uint64())) == [0, 7, 2**64 - 1]
    texts = pa.array(["", "a"])
    forms = [texts, texts.dictionary_encode(), texts.cast(pa.large_string()), texts.cast(pa.binary())]
    assert [keys(form) for form in forms] == [[0x2D06800538D394C2, 0xE6C632B61E964E1F]] * 4
    assert keys_of(pd.DataFrame({"id": ["", "a"]}), "train", "id").tolist() == keys(texts)
    raw = uuid.uuid4().bytes
    assert keys(pa.array([raw], pa.uuid())) == keys([raw])
    generated = [{"path_prefix": "a", "file_name": "b", "fragment": 2, "row_id": row} for row in (0, 5)]
    assert keys(generated) == [keys(["a/b/2"])[0] + row for row in (0, 5)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1]}, "no id column 'id', only x"),
        ({"id": [1, None]}, "no value in its id column"),
        ({"id": [0.5]}, "has the type double"),
        ({"id": [[1]]}, "has the type list"),
    ],
)
def test_ids_that_cannot_tell_rows_apart_are_refused(columns, message):
    with pytest.raises(CheckpointError, match=message):
        keys_of(pa.table(columns), "train", "id")


@pytest.mark.parametrize("kind", KINDS)
def test_a_set_has_what_was_added_and_no_more(kind):
    every = KINDS[kind](np.random.default_rng(0))
    ordered = np.sort(every)
    found = KeySet()
    count = 0
    for part in np.array_split(every, 23):
        found.add(np.sort(part))
        count += len(part)
        assert np.array_equal(ordered[found.has(ordered)], np.sort(every[:count]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_has_what_was_added_while_it_merges_and_after_a_restore(kind, monkeypatch):
    for name, value in {"_PAGE_KEYS": 4096, "_LOOSE_KEYS": 512, "_MERGE_FROM_BYTES": 64, "_MERGE_KEYS": 2048}.items():
        monkeypatch.setattr(record, name, value)
    every = KINDS[kind](np.random.default_rng(0))
    seen = Record()
    count = 0
    for at, batch in enumerate(np.array_split(every, 300)):
        seen.add(batch)
        count += len(batch)
        if at % 11 == 0:
            assert np.array_equal(held(seen), np.sort(every[:count]))
        if at % 7 == 0 and seen._merge:
            seen._merge.result()
        if at % 100 == 50:
            seen = Record(*seen.pages())
    assert np.array_equal(held(seen), np.sort(every))
    merged = np.concatenate([keys_in(page) for page in seen.pages()[0]])
    assert len(merged) > COUNT / 2 and (merged[1:] > merged[:-1]).all()


def test_a_page_is_as_checkpoints_hold_it():
    page = bytes.fromhex("0500000000000000 02 789c63d461600400008d002f")
    assert keys_in(page).tolist() == [5, 6, 306]


def test_rows_in_order_take_next_to_no_room():
    seen = Record()
    for batch in np.split(np.arange(1 << 20, dtype=np.uint64), 1024):
        seen.add(batch)
    assert sum(len(page) for pages in seen.pages() for page in pages) < 10_000


@settings(deadline=None, max_examples=300)
@given(st.lists(st.integers(1, 30), max_size=12), st.integers(1, 6), st.integers(1, 7), st.booleans())
def test_a_split_gives_each_rank_as_many_batches_and_loses_no_row(sizes, world_size, batch_size, drop_last):
    total = sum(sizes)
    parts = np.split(np.arange(total, dtype=np.uint64), np.cumsum(sizes, dtype=int))[:-1]
    split = Split(world_size, Batching(batch_size, drop_last))
    counts = Counter()
    dealt = []
    for rank, portion in split.deal(Portion(at, np.arange(len(part)), part) for at, part in enumerate(parts)):
        assert np.array_equal(parts[portion.block][portion.rows], portion.keys)
        counts[rank] += portion.size
        dealt += portion.keys.tolist()
    assert len(set(dealt)) == len(dealt)
    if drop_last:
        assert {counts[rank] // batch_size for rank in range(world_size)} == {total // (world_size * batch_size)}
        assert (split.batches, split.left) == (total // (world_size * batch_size), [])
        return
    assert sorted(dealt + split.left) == list(range(total))
    assert not split.left or batch_size == 1 or total < world_size
    assert len(split.left) < world_size
    for rank in range(world_size):
        assert max(split.batches, (split.batches - 1) * batch_size) <= counts[rank] <= split.batches * batch_size
