"""The parts of a private cluster that need no Ray: the handover of its token, and its temporary folder."""

import os
import socket
import tempfile
from pathlib import Path

import pytest

from ckpt_service import CheckpointError
from ckpt_service.actors.runtime.folders import NodeFolder
from ckpt_service.protocol.network import LOOPBACK, answers
from ckpt_service.rank.connections.handover import Applicant, offering


def test_only_a_rank_whose_digest_was_posted_gets_the_token():
    rank, stranger = Applicant(), Applicant()
    with offering("the token", [rank.digest], LOOPBACK) as port, socket.create_connection((LOOPBACK, port)):
        with pytest.raises(CheckpointError, match="it was refused"):
            stranger.fetch(LOOPBACK, port, 60)
        stranger._secret = bytes.fromhex(rank.digest)  # which is all that the store has
        with pytest.raises(CheckpointError, match="it was refused"):
            stranger.fetch(LOOPBACK, port, 60)
        assert rank.fetch(LOOPBACK, port, 60) == "the token"
    assert not answers(f"{LOOPBACK}:{port}")


def test_a_new_node_removes_the_folder_of_a_killed_one_and_no_other(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setenv("RAY_TMPDIR", parent)
        (users := Path(parent, "ray-results")).mkdir()
        live, killed = NodeFolder(), NodeFolder()
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "another host")
            elsewhere = NodeFolder()
        for folder in (killed, elsewhere):
            os.close(folder.descriptor)
        new = NodeFolder()
        assert set(map(str, Path(parent).iterdir())) == {str(users), live.path, elsewhere.path, new.path}
        live.remove()
        new.remove()
