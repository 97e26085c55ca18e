"""Ranks that torchrun has restarted meet in a store which still has all that the ranks before them have posted."""

import os

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers a back end that needs no peer)

from ckpt_service import CheckpointError
from ckpt_service.rank.connections.mailbox import Mailbox
from tests.support.forks import statuses_of
from tests.support.waiting import until


def board_of(port):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("fake", store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    return store, lambda: Mailbox(None)


def meet(port, start, first):
    """Exchange the name of this `start` on two boards. The rank `first` has posted before the other comes."""
    store, make_board = board_of(port)
    rank = dist.get_rank()
    if rank != first % dist.get_world_size():
        until(lambda: store.check([start]))
    for number in range(2):
        mailbox = make_board()
        mailbox.post("hello", [start, number])
        store.set(start, "")
        others = [0] if rank else range(1, dist.get_world_size())
        assert mailbox.collect("hello", others, 60, "come") == [[start, number]] * len(others)


def give_up(port):
    mailbox = board_of(port)[1]()
    with pytest.raises(CheckpointError, match="rank 1 did not come"):
        mailbox.post("hello", None)
        mailbox.collect("hello", [1], 0, "come")
    mailbox.post("hello", {"error": "it gave up"})
    mailbox.start_anew()


@pytest.mark.parametrize("first", [0, -1])
def test_they_hear_only_each_other_whatever_their_hosts_have_counted(first):
    def start(function, *args, restarts):
        common = {"WORLD_SIZE": str(max(len(restarts), 2)), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        envs = [
            common | {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(count)}
            for rank, count in enumerate(restarts)
        ]
        assert statuses_of(function, store.port, *args, envs=envs) == [0] * len(envs)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    start(meet, "first", first, restarts=(0, 0))
    start(meet, "after a crash on one host", first, restarts=(0, 1))
    start(meet, "after a host has joined", first, restarts=(0, 1, 0))
    start(give_up, restarts=(0,))
    start(meet, "after rank 1 never came", first, restarts=(0, 2))
