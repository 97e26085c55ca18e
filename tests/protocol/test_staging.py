"""A save that counts as staged needs nothing more from its trainer."""

import asyncio
import os

import pytest
import torch

from ckpt_service import CheckpointError, load
from ckpt_service.protocol.keeper.keeper import Keeper
from ckpt_service.rank.saving.joining import Join
from ckpt_service.rank.saving.states import SaveState
from tests.support.local import Checkpointer
from tests.support.stores.gated import Gate


def test_a_save_is_not_staged_while_its_last_message_is_on_its_way(tmp_path, monkeypatch):
    async def late(*args, stage=Keeper.stage):
        await asyncio.sleep(0.3)
        await stage(*args)

    late.__name__ = "stage"
    monkeypatch.setattr(Keeper, "stage", late)
    gate = Gate(tmp_path)
    with Checkpointer(gate.url, {"weights": torch.arange(4)}, storage_options=gate.options) as ckpt:
        with gate.holding():
            save = ckpt.save(3)
            save._job.wait_past(SaveState.COPYING)
            ckpt._rank.session.keeper.peer.call(Keeper.retire)  # as if the trainer had died
        assert save.wait().step == 3
    assert load(tmp_path / "run")["weights"].tolist() == [0, 1, 2, 3]


def test_a_python_without_memfd_create_stages_all_the_same(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with Checkpointer(tmp_path, {"weights": torch.arange(4)}) as ckpt:
        ckpt.save(1).wait()
    assert load(tmp_path)["weights"].tolist() == [0, 1, 2, 3]


def test_a_rank_that_gets_its_ticket_but_has_no_buffers_fails_the_save_at_once(monkeypatch, tmp_path):
    """That happens when an outage cuts a join off, and the keeper cannot be replaced for the repeat."""
    join = Join.despite_outages
    with Checkpointer(tmp_path, {"weights": torch.ones(3)}) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(Join, "despite_outages", lambda *args: (None, join(*args)[1]))
            with pytest.raises(CheckpointError, match="the save of step 1 failed: it has lost its keeper"):
                ckpt.save(1).wait()
        assert ckpt.save(2).wait().step == 2
