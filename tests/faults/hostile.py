"""A fuzzer for the parsers. It changes fields, not only bytes, and gives our own format valid checksums again."""

import argparse
import dataclasses
import functools
import io
import itertools
import json
import pickletools
import random
import shutil
import struct
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from xxhash import xxh3_64_intdigest

from ckpt_service import CheckpointError, Parts, load
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.copying import copy_checkpoint
from ckpt_service.storage.run.verify import verify
from ckpt_service.storage.stores.location import Location
from tests.faults.damage import HARMS
from tests.faults.job import Job, state_at
from tests.fixtures import format_1
from tests.support import zoo
from tests.support.offline import restore

FIXTURES = Path(__file__).parents[1] / "fixtures"
OTHERS = ("zero2", "zero3", "lightning")
NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 7, 255, 2**16, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1]
WORDS = [
    "",
    "../../outside",
    "/etc/passwd",
    "a\0b",
    "float64",
    "bool",
    "int64",
    "bound",
    "local",
    "model",
    "+grad",
    "F64",
]
ODD = [None, True, 0.5, float("nan"), [], [[]], {}, ["range", 0, 2**62, 1], ["Fraction", "1e999999999", None]]


def mutated(tree, rng, leaf=lambda item, rng: None):
    """A copy with one place changed. `leaf` may change a leaf in a way of its own."""
    if isinstance(tree, list | dict) and tree and rng.random() < 0.93:
        tree, key = tree.copy(), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if (luck := rng.random()) < 0.04:
            del tree[key]
        elif luck < 0.1:
            tree[key] = rng.choice(list(tree.values()) if isinstance(tree, dict) else tree)
        else:
            tree[key] = mutated(tree[key], rng, leaf)
        return tree
    if (own := leaf(tree, rng)) is not None:
        return own
    if rng.random() < 0.7 and isinstance(tree, int | str):
        return rng.choice([*NUMBERS, tree // 2, abs(tree - 1)] if isinstance(tree, int) else WORDS)
    return rng.choice([*NUMBERS, *WORDS, *ODD, *ODD])


def _mutated_bytes(data, rng):
    """Bytes in our metadata are a compressed table, msgpack, or numbers."""
    if not (isinstance(data, bytes) and data):
        return None
    with suppress(zlib.error):
        return zlib.compress(_mutated_numbers(zlib.decompress(data), rng))
    with suppress(ValueError, msgpack.UnpackException):
        return msgpack.packb(mutated(msgpack.unpackb(data), rng, _mutated_bytes))
    return _mutated_numbers(data, rng) if len(data) % 8 == 0 else rng.choice(HARMS)(data, rng)


def _mutated_numbers(data, rng):
    numbers = np.frombuffer(data, "<i8").copy()
    if len(numbers):
        numbers[rng.randrange(len(numbers))] = rng.choice(NUMBERS)
    return numbers.tobytes()


def sealed(payload, version=1):
    checked = struct.pack("<I", version) + payload
    return b"CKPTSVC\n" + struct.pack("<Q", xxh3_64_intdigest(checked)) + checked


def rewrite(folder, name, change):
    """Change the body of one of a checkpoint's metadata objects, and mend the checksums that lead to it."""
    before = (folder / name).read_bytes()
    (folder / name).write_bytes(after := sealed(msgpack.packb(change(msgpack.unpackb(before[20:]))), before[16]))
    if name == "index":
        rewrite(folder, "manifest", lambda body: body | {"index_checksum": int.from_bytes(after[8:16], "little")})
    elif name != "manifest":
        rewrite(folder, "index", lambda body: body | {"parts": body["parts"].replace(before[8:16], after[8:16])})


def mutated_pickle(data, rng):
    """Change one instruction of the first few pickles in `data`."""
    stream, found = io.BytesIO(data), []
    with suppress(ValueError):
        while True:
            found += [(code.name, argument, at) for code, argument, at in pickletools.genops(stream)]
    spans = [(name, item, at, end) for (name, item, at), (_, _, end) in itertools.pairwise(found)]
    name, item, at, end = rng.choice(spans)
    if "INT" in name or name == "LONG1":
        new = b"\x8a\x08" + struct.pack("<q", rng.choice(NUMBERS))
    elif "UNICODE" in name:
        word = rng.choice([*WORDS, *(other for _, other, _, _ in spans if isinstance(other, str))]).encode()
        new = b"X" + struct.pack("<I", len(word)) + word
    elif "GET" in name:
        new = b"j" + struct.pack("<I", rng.randrange(item + 20))
    else:
        _, _, low, high = rng.choice([span for span in spans if span[0] == name or rng.random() < 0.05])
        new = rng.choice([data[low:high], data[low:high], b"", data[at:end] + b"0N"])
    data = data[:at] + new + data[end:]
    # A frame says its length, and a pickle needs none.
    return data[:2] + data[11:] if data[2:3] == b"\x95" else data


def with_pickle(archive, change):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return out.getvalue()


def _mutated_file(file, rng):
    data, change = file.read_bytes(), functools.partial(mutated_pickle, rng=rng)
    if rng.random() < 0.25 or file.suffix == ".distcp" or file.name == "latest":
        return rng.choice(HARMS)(data, rng)
    if file.suffix == ".json":
        return json.dumps(mutated(json.loads(data), rng)).encode()
    if file.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(mutated(json.loads(data[8:end]), rng)).encode()
        return struct.pack("<Q", len(header)) + header + data[end:]
    return with_pickle(data, change) if data.startswith(b"PK") else change(data)


def _load(folder):
    # With no model to ask, its optimizer's parameters cannot be named.
    return load(folder, only=["model"] if folder.name == "lightning" else None)


@dataclasses.dataclass
class _Best:
    scores: torch.Tensor
    args: argparse.Namespace


def _split_state(*ranks):
    """Parts, a container, an instance, buffers that differ, and a state dict with more in it."""
    stages = [torch.nn.ModuleDict({str(rank): torch.nn.Linear(2, 2)}) for rank in ranks]
    optimizers = [torch.optim.SGD(stage.parameters(), momentum=0.5) for stage in stages]
    for stage, optimizer in zip(stages, optimizers, strict=True):
        stage.register_buffer("seen", torch.arange(ranks[0] + 1))
        optimizer.register_state_dict_post_hook(lambda _, saved: saved.update(limit=[1, 2]))
        optimizer.state[next(stage.parameters())]["factors"] = [torch.ones(3, 2).t()]
    more = [torch.Generator(), {"best": _Best(torch.ones(2), argparse.Namespace(lr=1))}]
    return {"model": Parts(*stages), "optimizer": Parts(*optimizers), "more": more}


def _state_for(folder):
    if folder.parent.parent.name == "split":
        return _split_state(0)
    if folder.parent.name == "checkpoints":
        return state_at(0, 0)
    return zoo.build(SimpleNamespace(device="cpu"), "plain").state if folder.name in OTHERS else format_1.build()


class Corpus:
    """A sound checkpoint of each format, in a folder each."""

    def __init__(self, folder):
        self.folder, state = Path(folder), format_1.build()
        state["model"](torch.arange(4)).sum().backward()
        state["optimizer"].step()
        tree = {key: state[key].state_dict() for key in ("model", "optimizer", "scheduler")}
        tree |= {"step": 3, "extra": [np.arange(3), {1, 2}, torch.Size([1]), torch.device("cpu"), 1j]}
        for name in ("zip", "legacy", "safetensors"):
            (self.folder / name).mkdir(parents=True)
        torch.save(tree, self.folder / "zip/state.pt")
        torch.save(tree, self.folder / "legacy/state.pt", _use_new_zipfile_serialization=False)
        weights, shard = {name: tensor.clone() for name, tensor in tree["model"].items()}, "model-1-of-1.safetensors"
        save_file(weights, self.folder / "safetensors" / shard)
        index = json.dumps({"weight_map": dict.fromkeys(weights, shard)})
        (self.folder / "safetensors/model.safetensors.index.json").write_text(index)
        dcp.save(
            {key: tree[key] for key in ("model", "scheduler", "step")}, checkpoint_id=self.folder / "dcp", no_dist=True
        )
        for name in OTHERS:
            shutil.copytree(FIXTURES / name, self.folder / name, ignore=shutil.ignore_patterns("expected.pt"))
        self.foreign = sorted(self.folder.iterdir())
        saved = sorted((FIXTURES / "format-1/run/checkpoints").iterdir())
        self.ours = [shutil.copytree(one, self.folder / one.name) for one in saved]
        for sound in self.foreign + self.ours:
            assert _load(sound)["model"]
        with Job(Location.of(self.folder / "format-2"), incremental=True) as job:
            self.ours += [Path(job.open().save(1).path), Path(job.save(2).path)]
        self.incremental = self.ours[-1]
        with Job(Location.of(self.folder / "split")) as job:
            self.ours.append(Path(job.open().save(1, more=_split_state).path))

    def try_seed(self, seed):
        """Returns whether it was refused. Anything but a CheckpointError is raised."""
        rng = random.Random(seed)
        folder = rng.choice(rng.choice([self.ours, self.foreign]))
        files = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
        try:
            if folder in self.ours:
                name = rng.choice(["manifest", *["index"] * 4, *["rank-00000.part"] * 4, "rank-00001.part"])
                rewrite(folder, name, lambda body: mutated(body, rng, _mutated_bytes))
                with suppress(CheckpointError):
                    verify(Location.of(folder).open(), every_byte=True)
                with suppress(CheckpointError), tempfile.TemporaryDirectory() as copy:
                    copy_checkpoint(Checkpoint(Location.of(folder).open()), Location.of(copy).open())
            else:
                file = rng.choice(list(files))
                file.write_bytes(_mutated_file(file, rng))
            with suppress(CheckpointError):
                restore(_state_for(folder), folder, strict=False)
            with suppress(CheckpointError):
                _load(folder)
                return False
            return True
        finally:
            for file, data in files.items():
                file.write_bytes(data)
