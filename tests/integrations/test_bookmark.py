"""What a resumed pass over a loader costs, and what it says when it cannot be the same."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from ckpt_service.integrations.places.bookmark import Bookmark
from ckpt_service.integrations.places.tape import MAX_INTERRUPTIONS
from ckpt_service.state.values import codec
from tests.support.table import data


class Noting(data.Rows):
    def __init__(self, folder):
        super().__init__(40)
        self.folder = folder

    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        return index


def left_after(loader, batches):
    """Take that many, with a draw after each as in training, and give the saved place."""
    bookmark = Bookmark(loader)
    for _ in islice(bookmark, batches):
        torch.rand(1)
    return codec.decode(codec.encode(bookmark.state_dict(0), ("place",)), "place")


def resumed(loader, state):
    bookmark = Bookmark(loader)
    bookmark.load_state_dict(state)
    return bookmark


@pytest.mark.parametrize(("workers", "first_loaded"), [(0, 22), (2, 20)])
def test_the_batches_that_were_used_are_not_loaded_again_but_for_less_than_a_round_of_the_workers(
    tmp_path, workers, first_loaded
):
    state = left_after(DataLoader(range(40), 2, num_workers=workers), 11)
    batches = list(resumed(DataLoader(Noting(tmp_path), 2, num_workers=workers), state))
    assert torch.cat(batches).tolist() == list(range(22, 40))
    assert sorted(int(file.name) for file in tmp_path.iterdir()) == list(range(first_loaded, 40))


def test_persistent_workers_give_plain_batches_to_whoever_else_reads_the_loader():
    loader = DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
    left_after(loader, 1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


class Long(data.Stream):
    def __iter__(self):
        return (self.draw(1000) for _ in range(self.count))


@pytest.mark.parametrize(("draw", "warns"), [(data.by_python, False), (data.by_torch, True)])
def test_a_long_stream_has_a_place_of_bounded_size_and_says_if_that_may_not_be_enough(caplog, draw, warns):
    state = left_after(DataLoader(Long(draw, 1000)), 3 * MAX_INTERRUPTIONS)
    assert len(state["pass"]["tape"]["interruptions"]) == (MAX_INTERRUPTIONS if warns else 1)
    assert len(list(resumed(DataLoader(Long(draw, 1000)), state))) == 1000 - 3 * MAX_INTERRUPTIONS
    assert ("goes on in another order" in caplog.text) == warns


def test_a_setting_that_the_next_job_has_changed_is_not_taken_back():
    state = left_after(DataLoader(data.Rows(8), 2), 1)
    longer = DataLoader(data.Rows(10), 2)
    assert [batch["index"].tolist() for batch in resumed(longer, state)] == [[2, 3], [4, 5], [6, 7], [8, 9]]
