"""Foreign files are read as they were written, bad ones are named, and no code from a file runs."""

import argparse
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ckpt_service import CheckpointError, load
from ckpt_service.storage.stores.local import LocalStore
from tests.support import zoo
from tests.support.offline import restore
from tests.support.zoo import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Recipe:
    def __init__(self):
        self.salt = 3


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_runs_unless_the_file_is_trusted(tmp_path, is_zip):
    model = nn.Linear(2, 2)
    harmless = {"args": argparse.Namespace(lr=0.5), "array": np.arange(6.0).reshape(2, 3).T, "set": {b"\xff"}}
    contents = {"model": model.state_dict(), "trap": Trap(tmp_path / "ran"), "recipe": Recipe(), "data": harmless}
    torch.save(contents, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    state = {"model": nn.Linear(2, 2), "data": None}
    assert "none of their code ran: posix.mkdir, tests.ranks.test_foreign_files.Recipe" in restore(
        state, tmp_path / "a.pt"
    )
    assert_same(state["model"].state_dict(), model.state_dict())
    assert (state["data"]["args"], state["data"]["set"]) == ({"lr": 0.5}, {b"\xff"})
    assert state["data"]["array"].tolist() == harmless["array"].tolist()
    assert set(load(tmp_path / "a.pt")) == {"model", "data"}
    with pytest.raises(CheckpointError, match=r"state\['recipe'\] .* is a .*Recipe.* trust_pickle=True"):
        restore({"recipe": None}, tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()

    restore(state := {"model": nn.Linear(2, 2), "recipe": None}, tmp_path / "a.pt", trust_pickle=True)
    assert (state["recipe"].salt, (tmp_path / "ran").exists()) == (3, True)
    assert_same(state["model"].state_dict(), model.state_dict())


def test_views_and_every_stride_are_read_as_they_were(tmp_path):
    base = torch.arange(120.0).view(2, 3, 4, 5)
    tensors = {"last": base.contiguous(memory_format=torch.channels_last), "slice": base[1, :, 1:3, ::2]}
    tensors |= {"wide": base[0, 0, 0].expand(3, 5), "fp8": base.to(torch.float8_e4m3fn), "empty": base[:0]}
    torch.save(tensors, tmp_path / "a.pt")
    assert_same(load(tmp_path / "a.pt")["model"], tensors)


def test_each_rank_reads_only_its_own_ranges(cpu_ranks, tmp_path):
    torch.save(nn.Linear(1000, 3000, bias=False).state_dict(), tmp_path / "a.pt")

    def scenario(rank):
        counts, read_into = [], LocalStore.read_into
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalStore, "read_into", lambda *args: counts.append(len(args[3])) or read_into(*args))
            rank.restore({"model": zoo.wrap(rank, nn.Linear(1000, 3000, bias=False), "fsdp2")}, tmp_path / "a.pt")
        return sum(counts)

    assert all(4e6 <= count < 4.4e6 for count in cpu_ranks(3, scenario))


def cut(path, fraction=0.7):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    return path


def written(path, data):
    path.write_bytes(data)
    return path


def torch_file(folder, **options):
    torch.save({"weight": torch.ones(5000)}, folder / "a.pt", **options)
    return folder / "a.pt"


def safetensors_file(folder, name="a.safetensors"):
    save_file({"weight": torch.ones(5000)}, folder / name)
    return folder / name


def index_of(folder, shard):
    return written(folder / "model.safetensors.index.json", b'{"weight_map": {"weight": "%s"}}' % shard).parent


def without(folder, source, pattern):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    sorted(folder.glob(pattern))[-1].unlink()
    return folder


def dcp_without(folder, name):
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": {"weight": torch.ones(3)}}, checkpoint_id=folder, no_dist=True)
    (folder / name).unlink()
    return folder


def other_zip(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("notes/a.txt", "hello")
    return folder / "a.zip"


BAD = {
    "zip": (lambda f: cut(torch_file(f)), "a.pt is truncated"),
    "old": (lambda f: cut(torch_file(f, _use_new_zipfile_serialization=False)), "a.pt is truncated"),
    "safetensors": (lambda f: cut(safetensors_file(f)), "a.safetensors is truncated"),
    "empty": (lambda f: written(f / "a.pt", b""), "a.pt is empty"),
    "lfs": (
        lambda f: written(f / "model.safetensors", b"version https://git-lfs.github.com/spec/v1\n").parent,
        "Git LFS",
    ),
    "html": (lambda f: written(f / "a.pt", b"<!DOCTYPE html>"), "not a checkpoint: it starts with b'<!DOCTYPE"),
    "other zip": (other_zip, "zip file of something else"),
    "other folder": (lambda f: written(f / "notes.txt", b"x").parent, "no checkpoint in any format .* notes.txt"),
    "parent folder": (lambda f: (f / "checkpoint-5").mkdir() or f, r"\(checkpoint-5\): give the path of one"),
    "no state": (lambda f: torch.save({"loss": 1}, f / "a.pt") or f / "a.pt", "holds no state dict .* loss"),
    "shard": (lambda f: index_of(f, b"gone.safetensors"), "the shard gone.safetensors, which .* lists, is missing"),
    "outside": (lambda f: index_of(f, b"../a.safetensors"), "outside its folder"),
    "index": (lambda f: safetensors_file(f, "model-00001-of-00002.safetensors").parent, "index.json is missing"),
    "zero rank": (lambda f: without(f, FIXTURES / "zero2", "*/*optim_states.pt"), "saved by 3 ranks, and .* missing"),
    "dcp shard": (lambda f: dcp_without(f, "__0_0.distcp"), "the shard __0_0.distcp, which .* is missing"),
    "dcp metadata": (lambda f: dcp_without(f, ".metadata"), "DCP shards but no .metadata"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_files_get_a_message_that_names_the_cause(tmp_path, case):
    make, message = BAD[case]
    with pytest.raises(CheckpointError, match=message):
        load(make(tmp_path))


@pytest.mark.parametrize("is_zip", [True, False])
def test_odd_neighbours_and_a_missing_crc_do_not_keep_the_weights_from_being_read(tmp_path, is_zip):
    shared, chain = Exception(list(map(str, range(30_000)))), None
    for _ in range(150):
        chain = Exception(chain)
    odd = {"epochs": [{"config": shared} for _ in range(100)], "chain": chain, "empty": np.str_("")}
    odd["quantized"] = [torch.quantize_per_tensor(torch.ones(3), 1, 0, kind) for kind in (torch.qint8, torch.qint32)]
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(
            {"odd": [odd], "model": {"weight": torch.arange(5.0)}},
            tmp_path / "a.pt",
            _use_new_zipfile_serialization=is_zip,
        )
    finally:
        torch.serialization.set_crc32_options(True)
    assert load(tmp_path / "a.pt")["model"]["weight"].tolist() == [0, 1, 2, 3, 4]
