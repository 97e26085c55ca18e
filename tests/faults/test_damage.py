"""Damaged and hostile files, in our format and in others."""

import json
import os
import pickle
import resource
import shutil
import struct
import sys
import zlib
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest
import torch

from ckpt_service import CheckpointError, load
from ckpt_service.storage.run.verify import verify
from ckpt_service.storage.stores.location import Location
from tests.faults.damage import DamagedRun
from tests.faults.hostile import Corpus, rewrite, sealed, with_pickle
from tests.support.offline import command
from tests.support.processes import run


@pytest.mark.sweep("True")
@pytest.mark.parametrize("incremental", [False, True])
def test_seeded_damage_is_always_found_and_never_restored(tmp_path, incremental):
    damaged = DamagedRun(tmp_path, incremental)
    for seed in range(150):
        damaged.try_seed(seed)


def test_fuzzed_metadata_is_read_or_refused(tmp_path):
    assert set(map(Corpus(tmp_path).try_seed, range(300))) == {True, False}


def test_a_lost_copy_of_a_head_is_reported_and_mended_and_renamed_folders_are_refused(tmp_path):
    first, _, third, _ = DamagedRun(tmp_path).checkpoints
    (head := sorted((tmp_path / "heads").iterdir())[-2]).unlink()
    assert f"{head} is missing" in command("verify", tmp_path, status=1)
    command("prune", tmp_path)
    command("verify", tmp_path)
    for old, new in ((first, tmp_path / "aside"), (third, first), (tmp_path / "aside", third)):
        old.rename(new)
    with pytest.raises(CheckpointError, match="is in the wrong folder"):
        load(tmp_path, step=1)
    with pytest.raises(CheckpointError, match=r"is in the wrong folder.*step=2"):
        load(tmp_path)


def ours(name, change):
    def make(corpus):
        rewrite(corpus.ours[0], name, change)
        return corpus.ours[0]

    return make


def incremental(name, **fields):
    def make(corpus):
        rewrite(corpus.incremental, name, lambda body: body | fields)
        return corpus.incremental

    return make


def numbers(*items):
    return np.array(items, "<u8").tobytes()


def layout(change):
    def change_index(body):
        change(found := msgpack.unpackb(body["layout"]))
        return body | {"layout": msgpack.packb(found)}

    return ours("index", change_index)


def first_tensor(field, value):
    return layout(lambda found: found["tensors"][0].__setitem__(field, value))


def first_table(*columns, rows=2, data=None):
    """Of a 7 by 3 tensor: the ranks, the starts and the sizes."""
    data = data or zlib.compress(np.diff(columns, prepend=0).astype("<i8").tobytes())
    return layout(lambda found: found["tables"].__setitem__(found["tensors"][0][6], [False, [], rows, 2, data]))


def value(tree):
    def change(body):
        return body | {"values": [[name, tree if name == ["data"] else data] for name, data in body["values"]]}

    return ours("rank-00000.part", change)


def raw(name, content):
    def make(corpus):
        file = corpus.ours[0] / name if "/" not in name else corpus.folder / name
        data = file.read_bytes()
        file.unlink()
        content(file, data) if callable(content) else file.write_bytes(content)
        return file.parent

    return make


def sparse(file, data):
    file.write_bytes(data)
    os.truncate(file, 1 << 36)


def pickled(body):
    def content(file, data):
        file.write_bytes(with_pickle(data, lambda _: b"\x80\x02" + body + b"."))

    return raw("zip/state.pt", content)


def edited(name, old, new):
    def content(file, data):
        assert old in data
        file.write_bytes(data.replace(old, new))

    return raw(name, content)


def saved(tree):
    return raw("zip/state.pt", lambda file, _: torch.save(tree(), file))


def tensors(**entries):
    header = (
        entries.get("text")
        or json.dumps(
            {name: dict(zip(("dtype", "shape", "data_offsets"), entry, strict=True)) for name, entry in entries.items()}
        ).encode()
    )
    return raw("safetensors/model-1-of-1.safetensors", struct.pack("<Q", len(header)) + header + bytes(64))


def doubled(levels, item=0):
    for _ in range(levels):
        item = [item, item]
    return item


def deep_by_reference():
    """Each list is shallow when it is first met."""
    lists = [[]]
    for _ in range(5000):
        lists.append([lists[-1]])
    return {"model": {"weight": torch.ones(1)}, "lists": lists}


def dcp_chunk(**fields):
    def content(file, data):
        metadata = pickle.loads(data)
        vars(metadata.state_dict_metadata["model.embed.weight"].chunks[0]).update(fields)
        file.write_bytes(pickle.dumps(metadata))

    return raw("dcp/.metadata", content)


def zero_shape(shape):
    def content(file, data):
        # One of its parameters is 13 by 7.
        file.write_bytes(with_pickle(data, lambda body: body.replace(b"K\rK\x07\x86", shape + b"K\x07\x86")))

    return raw("zero2/global_step2/mp_rank_00_model_states.pt", content)


CALLS_CODE = b"cos\nsystem\nX\x09\x00\x00\x00touch ran\x85R"
# What to do to a sound checkpoint, and what the refusal says.
HOSTILE = {
    "newer version": (raw("manifest", sealed(b"\x80", version=4)), "format version 4.*upgrade ckpt-service"),
    "huge manifest": (raw("manifest", sparse), "past the limit of 16 MiB"),
    "huge index": (raw("index", sparse), "past the limit of 256 MiB"),
    "huge part": (raw("rank-00000.part", sparse), "past the limit of 2048 MiB"),
    "named pipe": (raw("index", lambda file, _: os.mkfifo(file)), "not a regular file"),
    "arrays of false lengths": (raw("manifest", sealed(b"\xdd\x00\x70\x00\x00" * 900 + bytes(8 << 20))), "malformed"),
    "deep manifest": (raw("manifest", sealed(b"\x91" * 10**6)), "nests too deep"),
    "too many ranks": (ours("index", lambda body: body | {"parts": bytes(8 << 19)}), "limit of 262144 ranks"),
    "huge shape": (first_tensor(3, [2**40, 2**40]), r"limit of 2\*\*48 elements"),
    "shape beyond its bytes": (first_tensor(3, [2**40, 3]), "its bytes are not the manifest's"),
    "negative shape": (first_tensor(3, [-7, 3]), "-7 is not a size"),
    "too many dimensions": (first_tensor(3, [1] * 33), "up to 32 sizes"),
    "overlapping regions": (first_table([0, 1], [0, 3], [0, 0], [4, 4], [3, 3]), "overlap or leave a gap"),
    "missing region": (first_table([0], [0], [0], [4], [3], rows=1), "overlap or leave a gap"),
    "region outside": (first_table([0, 1], [0, 4], [0, 0], [4, 4], [3, 3]), "outside its tensor"),
    "table that inflates": (first_table(rows=2**27, data=zlib.compress(bytes(1 << 26))), "limit of 262144 pieces"),
    "huge objects": (ours("rank-00000.part", lambda body: body | {"object_bytes": 1 << 40}), "sizes do not agree"),
    "piece beyond its checksums": (incremental("rank-00000.part", sizes=numbers(2**62)), "sizes do not agree"),
    "object inside a block": (incremental("rank-00000.part", objects=numbers(1, 79_999)), "sizes do not agree"),
    "base outside the run": (incremental("manifest", base=[["../..", 1], 1, 1]), "malformed"),
    "base that is itself": (incremental("manifest", base=[[[1, 2], 2], 1, 1 << 20]), "another checkpoint has its name"),
    "deep value": (value(b"\x92\xa4list" * 500 + b"\x00"), "nests too deep"),
    "number with no end": (value(msgpack.packb(["Fraction", "1e9999999999", None])), "malformed"),
    "array of objects": (value(msgpack.packb(["ndarray", "|O", ["tuple", 1], bytes(8)])), "malformed"),
    "pickle that calls code": (pickled(CALLS_CODE), "only.*os.system"),
    "huge memo": (pickled(b"Nr\xff\xff\xff\x7f"), "holds no state dict"),
    "huge bytearray": (pickled(b"\x96" + struct.pack("<Q", 1 << 34)), "limit of 1 GiB"),
    "deep key": (pickled(b"})" + b"\x85" * 10**6 + b"Ns"), "a key is past the limit"),
    "doubling key": (pickled(b"})" + b"2\x86" * 80 + b"Ns"), "a key is past the limit"),
    "deep pickle": (pickled(b")" + b"\x85" * 10**5), "limit of 200 levels"),
    "deep by reference": (saved(deep_by_reference), "limit of 200 levels"),
    "doubling lists": (saved(lambda: {"model": {"weight": torch.ones(1)}, "lists": doubled(80)}), "repeats its parts"),
    "repeating view": (saved(lambda: {"weight": torch.ones(1).expand(1 << 40)}), "16 times its size"),
    "shard outside": (
        edited("safetensors/model.safetensors.index.json", b"model-1", b"../model-1"),
        "outside its folder",
    ),
    "deep header": (tensors(text=b'{"a":' + b"[" * 10**6), "nests too deep"),
    "overlapping tensors": (tensors(a=("U8", [8], [0, 8]), b=("U8", [8], [4, 12])), "overlap"),
    "negative tensor": (tensors(a=("U8", [-8], [8, 0])), "is not a size"),
    "tensor past the end": (tensors(a=("U8", [2**40], [0, 2**40])), "truncated"),
    "empty and huge": (tensors(a=("U8", [0, 2**62, 2**62], [0, 0])), r"limit of 2\*\*48 elements"),
    "dcp file outside": (edited("dcp/.metadata", b"__0_0.distcp", b"../_0.distcp"), "outside its folder"),
    "dcp chunk outside": (dcp_chunk(sizes=(2**40, 3)), "lies outside"),
    "dcp gap": (dcp_chunk(sizes=(6, 3)), "leave a gap"),
    "dcp that calls code": (raw("dcp/.metadata", b"\x80\x02" + CALLS_CODE + b"."), "malformed"),
    "zero step outside": (raw("zero2/latest", b"../zero3/global_step2"), "whose folder is missing"),
    "zero huge shape": (zero_shape(b"J\xff\xff\xff\x7f"), "malformed"),
    "zero negative shape": (zero_shape(b"J\xff\xff\xff\xff"), "malformed"),
}


def refuse_all(folder):
    """Each may take 6 s of processor time and 400 MB."""
    os.chdir(folder)
    corpus = Corpus("corpus")
    shutil.copytree("corpus", "sound")
    for name, (make, message) in HOSTILE.items():
        print(name, flush=True)
        shutil.rmtree("corpus")
        shutil.copytree("sound", "corpus")
        hostile = make(corpus)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 400 * 10**6, -1))
        resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 6, -1))
        with pytest.raises(CheckpointError, match=message):
            load(hostile)
        if "region" in name:
            assert message in verify(Location.of(hostile).open(), every_byte=False)[0].problem
        resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
    assert not Path("ran").exists()


@pytest.mark.slow
def test_hostile_metadata_is_refused_by_its_cause_under_a_cap_on_memory_and_time(tmp_path):
    done = run(sys.executable, "-c", f"import {__name__} as m; m.refuse_all({str(tmp_path)!r})")
    assert done.stdout.splitlines() == list(HOSTILE)
