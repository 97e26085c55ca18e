"""What format 2 allows beyond what a job writes today."""

from pathlib import Path

import numpy as np
import torch

from ckpt_service import load
from ckpt_service.format import MANIFEST, Kind, Manifest, Position
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.index import INDEX, encode_index
from ckpt_service.format.layout import Entry, Layout, Role, Table, TensorInfo
from ckpt_service.format.part import piece_key
from ckpt_service.state.values.codec import encode
from ckpt_service.storage.run.copying import write_rank
from ckpt_service.storage.stores import Location
from tests.support.offline import command
from tests.support.spec_reader import read_tensors


def test_a_rank_may_hold_several_pieces_of_a_tensor_or_none(tmp_path):
    name, whole, folder = ("model", "weight"), torch.arange(24).view(6, 4), Location.of(tmp_path / "saved").open()
    rows_by_rank, checksums = [[4, 0], [], [2]], []
    for rank, rows in enumerate(rows_by_rank):
        stream = b"".join(whole[row : row + 2].numpy().tobytes() for row in rows)

        def fill(offset, into, stream=stream):
            into[:] = stream[offset : offset + len(into)]

        values = {("model",): encode({"names": {"weight": "weight"}}, ())} if rank == 0 else {}
        checksums.append(write_rank(folder, rank, [(piece_key(name, at), 64) for at in range(len(rows))], values, fill))
    table = Table(False, (), np.array([0, 0, 2]), np.array([[4, 0], [0, 0], [2, 0]]), np.array([[2, 4]] * 3))
    tensors = {name: TensorInfo("int64", 8, (6, 4), Role.PARAMETER, "cpu")}
    layout = Layout({"model": Entry.MODULE}, tensors, {name: 0}, [table.encode()], {("model",): 0}, frozenset())
    folder.put(INDEX, index := encode_index(layout.encode(), checksums, []))
    folder.put(MANIFEST, Manifest("run", Position(1, 1), 1, Kind.SHARDED, 3, 192, {}, 0, checksum_of(index)).encode())

    command("copy", folder.url, tmp_path / "copy")
    for path in (folder.url, tmp_path / "copy"):
        command("verify", path)
        assert torch.equal(load(path)["model"]["weight"], whole)
        assert read_tensors(Path(path))[name].tobytes() == whole.numpy().tobytes()
