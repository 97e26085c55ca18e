"""Real ranks: the one that stays away from a collective is told from those that wait in it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckpt_service.protocol.coordinator.hangs.account import hang_of
from ckpt_service.protocol.coordinator.hangs.stall import Stall
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.rank.connections import flight_recorder
from tests.support.waiting import until


def stay_away(released):
    until(released.exists)


def stall_once(rank, folder, in_backward):
    """Returns what this rank's keeper has found, while rank 1 kept rank 0 waiting."""

    def look():
        until(lambda: Path(folder, "waiting").exists() if rank.number else is_waiting())
        Path(folder, "waiting").touch()
        found = rank.ckpt._rank.session.keeper.peer.call(Keeper.look, thread)
        Path(folder, f"seen-{rank.number}").touch()
        until(lambda: {"seen-0", "seen-1"} <= set(os.listdir(folder)))
        Path(folder, "released").touch()
        return found

    def is_waiting():
        return any(one.awaited for one in flight_recorder.collectives())

    thread = threading.get_ident()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(rank.device))
    loss = model(torch.ones(2, device=rank.device)).sum()
    dist.barrier()
    loss.item()
    until(lambda: not is_waiting())
    with ThreadPoolExecutor(1) as other:
        looking = other.submit(look)
        if rank.number == 1:
            stay_away(Path(folder, "released"))
        if in_backward:
            loss.backward()
        else:
            dist.all_reduce(loss.detach())
        loss.item()
        return looking.result()


@pytest.mark.parametrize("in_backward", [False, True])
def test_of_two_ranks_the_one_that_never_entered_the_collective_is_named(ranks, tmp_path, in_backward):
    stall = Stall()
    stall.on_looks(ranks(2, stall_once, tmp_path, in_backward), 0)
    hang = hang_of(stall, ["a", "b"], 0, 5, 30)
    assert (hang.ranks, hang.hosts, [stack.ranks for stack in hang.stacks]) == ([1], ["b"], [[1], [0]])
    assert any(frame.endswith(" in stay_away") for frame in hang.stacks[0].frames)
    assert hang.collective.startswith("all_reduce number ")
    assert hang.collective.endswith(" is awaited by rank 0, and was never entered by rank 1")


def test_a_collective_of_a_group_that_was_aborted_holds_up_no_later_group_of_that_name():
    def entry(pg_id, number, retired):
        fixed = {"process_group": ["0", "default_pg"], "profiling_name": "nccl:all_reduce", "state": "scheduled"}
        numbers = {"pg_id": pg_id, "collective_seq_id": number, "record_id": 10 * pg_id + number}
        return fixed | numbers | {"retired": retired, "is_p2p": False}

    (summary,) = flight_recorder.summarize([entry(0, 9, False), entry(1, 1, False), entry(1, 2, False)])
    assert summary == ("nccl group 0 (default_pg)", 2, 12, "all_reduce", 1)
