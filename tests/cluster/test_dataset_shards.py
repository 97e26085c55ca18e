"""Iterating over dataset shards. The ranks are threads, and the dealer and Ray Data are real."""

import itertools
import pickle
import random
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from ray.data.collate_fn import ArrowBatchCollateFn
from ray.data.expressions import monotonically_increasing_id
from ray.train import DataConfig

from ckpt_service import CheckpointError, ray_train
from ckpt_service.actors.data.feed import Feed
from ckpt_service.actors.data.place import Place
from ckpt_service.actors.data.unseen import Unseen
from ckpt_service.errors import ServiceError
from ckpt_service.protocol.keeper import stacks
from ckpt_service.protocol.messages.hangs import Condition, Look, Place as Whereabouts
from tests.support.cluster.nodes import crash
from tests.support.cluster.shards import ROWS, by_id, dealt, on_each, resized, shards_of, shuffled
from tests.support.waiting import until

EVERY_ROW = list(range(ROWS))


class OnlyHalves(ArrowBatchCollateFn):
    def __call__(self, batch):
        assert batch.column_names == ["id", "x"]
        return torch.tensor(batch["x"].to_numpy()) / 2


WAYS = {
    "numpy": lambda shard: (batch["id"].tolist() for batch in shard.iter_batches(batch_size=5, prefetch_batches=0)),
    "pandas": lambda shard: (list(batch.id) for batch in shard.iter_batches(batch_size=5, batch_format="pandas")),
    "collated": lambda shard: (
        batch.long().tolist()
        for batch in shard.iter_torch_batches(
            batch_size=5, collate_fn=OnlyHalves(), prefetch_batches=4, local_shuffle_buffer_size=20
        )
    ),
}


def rows(shard):
    return ([row["id"]] for row in shard.iter_rows())


def taken(shards, way, count=None):
    """Give the rows of so many batches on each rank, or of all, which must be as many on each."""
    by_rank = on_each(shards, lambda shard: list(itertools.islice(way(shard), count)))
    assert len(set(map(len, by_rank))) == 1
    batches = [batch for batches in by_rank for batch in batches]
    assert all(1 <= len(batch) <= 5 for batch in batches)
    return [row for batch in batches for row in batch]


@pytest.fixture(scope="module")
def desk(cluster):
    with dealt(shuffled()) as desk:
        yield desk


@pytest.mark.parametrize("way", WAYS)
def test_each_row_comes_once_through_changes_of_size(desk, way):
    shards = shards_of(desk, 3)
    seen = taken(shards, WAYS[way], 2)
    shards = resized(desk, shards, 4)
    seen += taken(shards, WAYS[way], 1)
    shards = resized(desk, shards, 2)
    seen += taken(shards, WAYS[way])  # 26 rows are six batches, and 25 would be five
    assert sorted(seen) == EVERY_ROW
    assert [shard.epoch for shard in shards] == [1, 1]


def test_it_draws_nothing_from_the_global_generators(desk):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    assert sorted(taken(shards_of(desk, 1), WAYS["collated"])) == EVERY_ROW
    assert states() == before


@pytest.mark.slow
def test_rows_that_are_too_few_for_all_ranks_go_to_the_next_epoch(desk):
    shards = shards_of(desk, 2)
    seen = taken(shards, WAYS["numpy"], 9)
    seen += taken(shards, rows, 4)
    shards = resized(desk, shards, 4)
    assert (len(seen), taken(shards, WAYS["numpy"]), shards[0].epoch) == (ROWS - 3, [], 1)
    shards = resized(desk, shards, 3)
    seen += taken(shards, rows, 20)
    seen += taken(shards, rows)
    assert (len(seen), shards[0].epoch) == (2 * ROWS - 2, 2)
    seen += taken(resized(desk, shards, 1), rows)
    assert Counter(seen) == dict.fromkeys(EVERY_ROW, 3)


@pytest.mark.slow
def test_drop_last_drops_only_what_ends_the_epoch(desk):
    def whole(shard):
        return (batch["id"].tolist() for batch in shard.iter_batches(batch_size=5, drop_last=True))

    shards = shards_of(desk, 2)
    seen = taken(shards, whole, 3)
    shards = resized(desk, shards, 3)
    seen += taken(shards, whole)
    assert len(seen) == len(set(seen)) == 30 + 60
    assert sorted(taken(shards, WAYS["numpy"])) == EVERY_ROW
    assert (shards[0].schema().names, "MapBatches" in shards[0].stats()) == (["id", "x"], True)


@pytest.mark.slow
def test_a_wait_for_the_other_ranks_ends_with_the_group_and_a_new_dealer_goes_on(desk):
    alone, _ = shards_of(desk, 2)
    alone._stop.set_result(None)
    with pytest.raises(ServiceError, match="has ended"):
        next(WAYS["numpy"](alone))
    (shard,) = shards_of(desk, 1)
    batches = WAYS["numpy"](shard)
    seen = next(batches)
    crash(desk.dealer)
    with pytest.raises(ServiceError, match="'train'"):
        for batch in batches:
            seen += batch
    assert sorted(seen + taken([shard], WAYS["numpy"])) == EVERY_ROW


@pytest.mark.slow
def test_the_watch_for_hangs_tells_a_wait_for_rows_from_a_collate_fn_that_is_stuck(cluster, tmp_path):
    def held_back(batch):
        while not (tmp_path / "go").exists():
            threading.Event().wait(0.05)
        return batch

    def collate(batch):
        is_collating.set()
        may_go_on.wait()
        return batch

    def look():
        threads = {
            thread: [stacks.Frame(one.filename, "1", one.name) for one in reversed(traceback.extract_stack(frame))]
            for thread, frame in sys._current_frames().items()
        }
        return stacks.with_stack(Look(Condition.ANSWERS), threads, training_thread)

    is_collating = threading.Event()
    may_go_on = threading.Event()
    with dealt(ray.data.range(4).map_batches(held_back)) as desk, ThreadPoolExecutor(1) as thread:
        (shard,) = shards_of(desk, 1)
        training_thread = thread.submit(threading.get_ident).result()
        batches = thread.submit(list, shard.iter_torch_batches(batch_size=4, collate_fn=collate))
        try:
            until(lambda: (seen := look()).place is Whereabouts.DATASET and "iter_threaded" in str(seen.frames))
            (tmp_path / "go").touch()
            until(is_collating.is_set)
            until(lambda: look().place is Whereabouts.PROGRAM)
        finally:
            (tmp_path / "go").touch()
            may_go_on.set()
        assert len(batches.result()) == 1


@pytest.mark.slow
def test_generated_ids_outlast_maps_and_are_not_shown(cluster, tmp_path):
    for at, part in enumerate(np.array_split(np.arange(2 * ROWS), 3)):
        pq.write_table(pa.table({"n": part, "other": part}), tmp_path / f"{at}.parquet", row_group_size=20)
    dataset = ray.data.read_parquet(tmp_path).select_columns(["n"]).filter(lambda row: row["n"] < ROWS)

    def way(shard):
        for batch in shard.iter_batches(batch_size=5):
            assert list(batch) == ["n"]
            yield batch["n"].tolist()

    with dealt(dataset.map_batches(lambda batch: batch), by_id("row", generate_id_column=True)) as desk:
        shards = shards_of(desk, 2)
        seen = taken(shards, way, 4)
        assert sorted(seen + taken(resized(desk, shards, 3), way)) == EVERY_ROW


@pytest.mark.slow
def test_each_epoch_has_its_own_seeded_order_which_a_resume_keeps(cluster):
    dataset = ray.data.range(ROWS, override_num_blocks=9).randomize_block_order(seed=ray.data.RandomSeedConfig(7))
    config = DataConfig(
        execution_options=ray.data.ExecutionOptions(preserve_order=True),
        dataset_checkpoint_configs=by_id().dataset_checkpoint_configs,
    )
    with dealt(dataset, config) as desk:
        shards = shards_of(desk, 1)
        first = taken(shards, rows)
        states = shards[0].state_dict()
        second = taken(shards, rows)
        shards[0].load_state_dict(states)
        start = taken(shards, rows, 20)
        assert start + taken(resized(desk, shards, 1), rows) == second != first


@pytest.mark.slow
def test_pandas_blocks_with_strings_for_ids(cluster):
    frames = [pd.DataFrame({"name": [f"row {at}" for at in part], "id": part}) for part in np.array_split(EVERY_ROW, 3)]
    with dealt(ray.data.from_pandas(frames), by_id("name")) as desk:
        shards = shards_of(desk, 2)
        seen = taken(shards, WAYS["pandas"], 3)
        assert sorted(seen + taken(resized(desk, shards, 3), WAYS["pandas"])) == EVERY_ROW


@pytest.mark.slow
def test_an_error_in_a_map_reaches_every_rank_and_is_no_loss_of_a_service(cluster):
    def error_of(shard):
        with pytest.raises(CheckpointError, match=r"(?s)'train' has failed.*ZeroDivisionError") as caught:
            next(rows(shard))
        return caught.type

    with dealt(ray.data.range(4).map(lambda row: 1 / 0)) as desk:
        assert on_each(shards_of(desk, 2), error_of) == [CheckpointError] * 2


@pytest.mark.parametrize(
    ("blocks", "seen", "message"),
    [
        ([[1, 2, 1]], [], "two rows with 1 in its id column"),
        ([["a", "b"], ["c", "b"]], [], "two rows with 'b' in its id column"),
        ([[1, 2], [2]], [2], "two rows with 2 in its id column"),
        ([[1, 2]], [2, 3, 4], "lacks 2 of the ids that were seen in epoch 0"),
    ],
)
def test_ids_that_repeat_or_have_changed_are_an_error(cluster, blocks, seen, message):
    place = Place("id")
    place.record.add(np.array(seen, np.uint64))
    unseen = Unseen(Feed.of("train", ray.data.range(1), by_id()), place.state_dict())
    with pytest.raises(CheckpointError, match=message):
        list(unseen.portions(ray.put(pa.table({"id": ids})) for ids in blocks))


def test_a_set_up_that_cannot_be_exact_is_refused_before_anything_runs(cluster):
    class Own(DataConfig):
        def configure(self, *_, **__):
            raise AssertionError

    dataset = ray.data.range(4)
    for given, config, message in [
        (dataset, DataConfig(), r"dataset_checkpoint_configs=\{'train': ray.train.DatasetCheckpointConfig\(id_column"),
        (dataset, DataConfig(datasets_to_split=[]), r"not split .* ray.train.get_dataset_shard\('train'\)"),
        (dataset, Own(), "Own.configure would not be used"),
        (dataset, by_id("row", generate_id_column=True), "needs a dataset that comes from read_parquet"),
        (dataset.with_column("row", monotonically_increasing_id()), by_id("row"), "another id at each execution"),
        (dataset.random_sample(0.5), by_id(), "random_sample chooses them with no seed"),
        (dataset.random_shuffle().limit(2), by_id(), "a limit after a shuffle chooses them with no seed"),
        (dataset.randomize_block_order().limit(2), by_id(), "a limit after a shuffle"),
        ([1, 2], by_id(), "must be a Ray Dataset, not a list"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Feed.of("train", given, config)
    with pytest.raises(CheckpointError, match="no worker of a Ray Train"):
        ray_train.dataset_shard("train")


def test_a_dataset_that_keeps_only_some_rows_is_made_to_keep_the_same(cluster, tmp_path):
    def is_ordered(dataset):
        return Feed.of("train", dataset, by_id()).options.preserve_order

    pq.write_table(pa.table({"id": EVERY_ROW}), tmp_path / "0.parquet")
    dataset = ray.data.read_parquet(tmp_path)
    assert not is_ordered(dataset.random_sample(0.5, seed=0).random_shuffle())
    assert is_ordered(dataset.limit(2).random_shuffle())
    assert is_ordered(dataset.random_shuffle(seed=0).limit(2))
    assert is_ordered(ray.data.read_parquet(tmp_path, shuffle=ray.data.FileShuffleConfig(seed=0)).limit(2))
    with pytest.raises(CheckpointError, match="a limit after a shuffle"):
        is_ordered(ray.data.read_parquet(tmp_path, shuffle="files").limit(2))


def test_a_way_to_iterate_that_cannot_be_exact_is_refused(desk):
    shards = shards_of(desk, 2)
    shard = shards[0]
    for method in (shard.materialize, shard.to_torch, shard.iter_jax_batches, lambda: shard.to_tf("x", "id")):
        with pytest.raises(CheckpointError, match="reads ahead of the loop"):
            method()
    with pytest.raises(CheckpointError, match="give the shard a batch_size"):
        shard.iter_torch_batches(batch_size=None)
    with pytest.raises(TypeError, match="another process"):
        pickle.dumps(shard)
    with pytest.raises(CheckpointError, match="one batch_size"):
        on_each(shards, lambda one: list(one.iter_batches(batch_size=2 + (one is shard))))
    with pytest.raises(CheckpointError, match="too few rows for a batch on each of 2 ranks"):
        on_each(shards, lambda one: list(one.iter_batches(batch_size=ROWS, drop_last=True)))
    shard.value.end_epoch([])
    with pytest.raises(CheckpointError, match="the same number of batches"):
        on_each(shards, lambda one: list(one.iter_rows()))
