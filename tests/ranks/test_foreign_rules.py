"""How foreign names are matched, what is refused, and that no code from a file runs."""

import argparse
import os
import shutil
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ckpt_service import CheckpointError, Source, load
from ckpt_service.storage.stores.local import LocalStore
from tests.support import originals, zoo
from tests.support.offline import restore
from tests.support.originals import STEPS, plain_job
from tests.support.zoo import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved_job(path, optimizer=zoo.adamw, model=lambda names: names):
    job = plain_job(optimizer)
    job.train(*STEPS)
    torch.save({"model": model(job.model.state_dict()), "optimizer": job.optimizer.state_dict()}, path)
    return job


def backwards(parameters):
    return zoo.adamw(list(parameters)[::-1])


def test_an_order_that_conflicts_is_refused_and_param_names_settle_it(tmp_path):
    job, target = saved_job(tmp_path / "a.pt", backwards), plain_job()
    names = [name for name, _ in job.model.named_parameters()][::-1]
    with pytest.raises(CheckpointError, match=r"state of another shape would go to gain .*param_names=\[...\]"):
        restore(target.state, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="does not list its parameters in the model's order"):
        restore(plain_job(backwards).state, tmp_path / "a.pt")
    for wrong, message in ((names[1:], "13 names for 14"), (names[::-1], "another shape"), (names[:1] * 14, "twice")):
        with pytest.raises(CheckpointError, match=message):
            restore(target.state, tmp_path / "a.pt", param_names=wrong)
    assert "matched by Source(param_names=...)" in restore(target.state, tmp_path / "a.pt", param_names=names)
    assert_same(target.whole(), job.whole())


def test_names_in_the_checkpoint_come_before_any_order(tmp_path):
    job, target = plain_job(), plain_job()
    job.optimizer = zoo.adamw([(f"module.{name}", parameter) for name, parameter in job.model.named_parameters()][::-1])
    job.train(*STEPS)
    torch.save({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, tmp_path / "a.pt")
    assert "matched by the names in the checkpoint" in restore(target.state, tmp_path / "a.pt")
    assert_same(target.whole(), job.whole())


def test_the_checkpoints_own_order_comes_before_the_models(tmp_path):
    def make(*names):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, target = make("b", "a"), make("a", "b")
    saved["model"]["a"](saved["model"]["b"](torch.ones(2))).sum().backward()
    saved["optimizer"].step()
    torch.save({key: value.state_dict() for key, value in saved.items()}, tmp_path / "a.pt")
    restore(target, tmp_path / "a.pt")
    assert_same(zoo.whole(*target.values()), zoo.whole(*saved.values()))


def trainable(parameters):
    return zoo.adamw([parameter for parameter in parameters if parameter.requires_grad])


@pytest.mark.parametrize(("saved_with", "restored_with"), [(trainable, zoo.adamw), (zoo.adamw, trainable)])
def test_either_optimizer_may_list_the_frozen_parameters(tmp_path, saved_with, restored_with):
    job, target = saved_job(tmp_path / "a.pt", saved_with), plain_job(restored_with)
    restore(target.state, tmp_path / "a.pt")
    assert_same(target.whole(), job.whole())


def test_a_choice_among_layers_of_one_shape_is_never_guessed(tmp_path):
    saved_job(tmp_path / "a.pt", trainable)
    target = plain_job()
    target.model.requires_grad_(True)
    with pytest.raises(CheckpointError, match=r"\[10\] parameters, which .* does not split into in just one way"):
        restore(target.state, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="another kind of optimizer"):
        restore(plain_job(torch.optim.SGD).state, tmp_path / "a.pt")


def test_steps_that_old_releases_saved_as_numbers_become_tensors(tmp_path):
    job, target = saved_job(tmp_path / "a.pt"), plain_job()
    old = torch.load(tmp_path / "a.pt")
    for state in old["optimizer"]["state"].values():
        state["step"] = int(state["step"])
    old["optimizer"]["param_groups"][0]["lr"] = 0.0
    torch.save(old, tmp_path / "a.pt")
    assert "the learning rate of optimizer is 0" in restore(target.state, tmp_path / "a.pt")
    assert_same(target.whole(), job.whole())


def test_a_prefix_is_resolved_against_the_model_and_a_real_child_is_left_alone(tmp_path):
    def nested(depth):
        return nn.Sequential(OrderedDict(module=nested(depth - 1))) if depth else nn.Linear(2, 2)

    for saved_depth, depth in ((1, 1), (2, 1), (1, 0), (0, 1)):
        saved, target = nested(saved_depth), nested(depth)
        torch.save(saved.state_dict(), tmp_path / "a.pt")
        assert ("prefix" in restore({"model": target}, tmp_path / "a.pt")) == (saved_depth != depth)
        assert [p.tolist() for p in target.parameters()] == [p.tolist() for p in saved.parameters()]


def test_rename_and_keys_cover_the_rest(tmp_path):
    def moved(names):
        return {"gan.g." + name.replace("blocks", "layers"): tensor for name, tensor in names.items()} | {
            "gan.d.x": torch.ones(1)
        }

    job = saved_job(tmp_path / "a.pt", model=moved)
    with pytest.raises(CheckpointError, match=r"missing from the checkpoint: model.gain"):
        restore({"model": plain_job().model}, tmp_path / "a.pt")
    for rename in ({"layers.": "blocks."}, lambda name: name.replace("layers", "blocks")):
        target = plain_job()
        restore(target.state, tmp_path / "a.pt", keys={"model": "model.gan.g"}, rename=rename)
        assert_same(target.whole(), job.whole())


def test_several_candidates_need_a_key(tmp_path):
    first, second, target = (nn.Linear(2, 2) for _ in range(3))
    torch.save({"student": first.state_dict(), "teacher": second.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"several candidates for 'model': student, teacher.* keys=\{'model'"):
        restore({"model": target}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="has no 'pupil'; at the top it has student, teacher"):
        restore({"model": target}, tmp_path / "a.pt", keys={"model": "pupil"})
    restore({"model": target}, tmp_path / "a.pt", keys={"model": "teacher"})
    assert_same(target.state_dict(), second.state_dict())


def test_our_own_checkpoints_take_keys_and_rename_too(cpu_ranks):
    def scenario(rank):
        job, target = plain_job(), zoo.build(rank, "fsdp2", seed=7, model=originals.Net)
        job.train(1)
        outer = nn.ModuleDict({"inner": job.model})
        path = rank.save({"ema": outer, "model": nn.Identity(), "adam": job.optimizer})
        for options in ({}, {"rename": {"inner": ""}}):
            target.train(2)
            rank.restore(target.state, Source(path, keys={"model": "ema", "optimizer": "adam"}, **options))
            assert_same(target.whole(), job.whole())

    cpu_ranks(2, scenario)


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
    assert "none of their code ran: posix.mkdir, tests.ranks.test_foreign_rules.Recipe" in restore(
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
