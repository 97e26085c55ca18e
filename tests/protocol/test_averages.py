"""Which checkpoints an average takes in, and what it makes of each kind of tensor."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from ckpt_service import CheckpointError, Keep, Source, list_checkpoints, load
from ckpt_service.integrations import dcp
from ckpt_service.interop.averaging import mean as means
from ckpt_service.storage.run import averages, holds
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.stores import Location
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.waiting import until
from tests.support.zoo import assert_same


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
            setattr(self, f"in_{str(dtype)[6:]}", nn.Parameter(torch.randn(5, 7, dtype=dtype) + 100))
        self.tied = self.in_float32
        self.scalar = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.register_buffer("running", torch.rand(9))
        self.register_buffer("count", torch.randint(1000, (2,)))
        self.frozen = nn.Parameter(torch.randn(999, generator=generator), requires_grad=False)
        self.register_buffer("mask", torch.tensor([torch.finfo().min, -torch.inf, -0.0]))
        # Packed codes, some of which look like NaN.
        self.register_buffer("packed", torch.arange(-200, 0, dtype=torch.int16).view(torch.bfloat16))


def mean_of(dicts):
    found = dict(dicts[-1])
    for name in found.keys() - {"count", "frozen", "mask", "packed"}:
        wide = torch.promote_types(found[name].dtype, torch.float32)
        found[name] = (sum(one[name].to(wide) for one in dicts) / len(dicts)).to(found[name].dtype)
    return found


def run_of(url, numbers, **options):
    """Each checkpoint's one weight is its step."""
    model = nn.Linear(1, 1, bias=False)
    ckpt = Checkpointer(url, {"model": model}, **options)

    def save(*numbers, value=None):
        for step in numbers:
            model.weight.data.fill_(step if value is None else value)
            path = ckpt.save(step).wait().path
        return Path(path)

    save(*numbers)
    return ckpt, save


def mean(source, **options):
    return load(source, **options)["model"]["weight"].item()


def rot(path):
    data = path / "rank-00000-00000.data"
    data.write_bytes(bytes(len(data.read_bytes())))


@pytest.mark.parametrize("incremental", [False, True])
def test_floating_weights_are_summed_in_fp32_and_all_else_is_the_newests(url, tmp_path, monkeypatch, incremental):
    monkeypatch.setattr(means, "BATCH_ELEMENTS", 16)
    dicts = []
    model = Mixed()
    with Checkpointer(url, state := {"model": model}, incremental=incremental, check_finite=False) as ckpt:
        for step in range(1, 6):
            dicts.append(Mixed().state_dict())
            model.load_state_dict(dicts[-1])
            state["other"] = {"step": step, "tensor": torch.full([2], float(step))}
            ckpt.save(step).wait()
    expected = mean_of(dicts[1:4])
    loaded = load(url, step=4, average=3)
    assert_same(loaded["model"], expected)
    assert (loaded["other"]["step"], loaded["other"]["tensor"].tolist()) == (4, [4, 4])
    assert not expected["in_bfloat16"].equal(sum(one["in_bfloat16"] for one in dicts[1:4]) / 3), "fp32 shows"
    assert_same(load(url, average=1)["model"], dicts[-1])

    output = command("export", url, tmp_path / "out.pt", "--step=4", "--average=3", with_stderr=True)
    assert "the weights of model are the average of steps 2, 3, 4" in output
    assert_same(torch.load(tmp_path / "out.pt")["model"], expected)
    assert json.loads(command("export", url, tmp_path / "out", "--average=5", "--json"))["step"] == 5
    exported = load_file(tmp_path / "out/model.safetensors")
    assert_same(exported, {name: tensor for name, tensor in mean_of(dicts).items() if name != "tied"})


def test_it_takes_the_good_ones_that_lead_to_the_chosen_one_and_each_step_once(tmp_path):
    ckpt, save = run_of(tmp_path, [1, 2])
    with ckpt:
        save(30, 40)
        ckpt.restore(step=2)
        rot(save(3))
        save(4, value=torch.nan)
        save(6, value=1000)
        save(6, 10)
    command("verify", tmp_path, status=1)
    assert mean(tmp_path, average=3) == (2 + 6 + 10) / 3
    assert mean(tmp_path, step=40, average=3) == (2 + 30 + 40) / 3
    assert mean(Source(list_checkpoints(tmp_path)[2].path, average=2)) == (2 + 30) / 2
    with pytest.raises(CheckpointError, match=r"an average of 5 needs .* has 4: step 1, 2, 6, 10"):
        load(tmp_path, average=5)
    with pytest.raises(CheckpointError, match="takes only good checkpoints, and step 4 has diverged"):
        load(tmp_path, step=4, average=2)


@pytest.mark.parametrize(("reader", "step"), [("load", None), ("restore", 8), ("restore", None)])
def test_an_earlier_one_is_passed_over_once_it_is_known_to_be_damaged(tmp_path, reader, step):
    def read():
        source = Source(tmp_path / "run", step=step, average=2)
        if reader == "load":
            return mean(source)
        with Checkpointer(tmp_path / "branch", {"model": (model := nn.Linear(1, 1, bias=False))}) as branch:
            branch.restore(source)
        return model.weight.item()

    ckpt, save = run_of(tmp_path / "run", [1, 2])
    with ckpt:
        rot(damaged := save(3))
        save(8)
    if reader == "load" or step:  # only a restore of the latest falls back
        with pytest.raises(CheckpointError, match=f"{damaged.name}.* is damaged"):
            read()
    assert read() == (2 + 8) / 2


def test_all_its_checkpoints_are_held_while_it_is_read(tmp_path, monkeypatch):
    def prune_and_fill(*arguments):
        command("prune", tmp_path, "--keep-last=1")
        fill(*arguments)

    run_of(tmp_path, [1, 2, 3, 4])[0].close()
    fill = means.Mean._fill
    monkeypatch.setattr(means.Mean, "_fill", prune_and_fill)
    assert mean(tmp_path, average=3) == 3
    assert [info.step for info in list_checkpoints(tmp_path)] == [2, 3, 4]
    monkeypatch.setattr(holds, "hold_for_reading", lambda _: None)  # as for a reader that may not write
    with pytest.raises(CheckpointError, match="an average of 3 needs"):
        load(tmp_path, average=3)


def test_plain_state_dicts_are_averaged_but_not_their_optimizer(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with Checkpointer(tmp_path / "run", state := {"app": None}) as ckpt:
        for step in (1, 3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            model.weight.data.fill_(step)
            state.update(app={"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            ckpt.save(step).wait()
    loaded = load(tmp_path / "run", average=2)["app"]
    assert loaded["model"]["weight"].eq(2).all()
    assert_same(loaded["optimizer"]["state"][0], optimizer.state_dict()["state"][0])
    command("export", tmp_path / "run", tmp_path / "out", "--average=2")
    assert load_file(tmp_path / "out/model.safetensors")["weight"].eq(2).all()
    with Checkpointer(tmp_path / "branch", {"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.restore(Source(tmp_path / "run", average=2))
    assert model.weight.eq(2).all()


def test_what_has_no_average_is_refused(tmp_path):
    url = tmp_path / "run"
    state = {"model": nn.Linear(2, 2), "progress": torch.ones(2)}
    with Checkpointer(url, state) as ckpt:
        ckpt.save(1).wait()
        for step in (2, 3):
            state["model"] = nn.Linear(2, 3)
            state["model"].register_buffer("codes", torch.full([4], step).to(torch.float8_e4m3fn))
            path = ckpt.save(step).wait().path
    for arguments, message in (
        ((url, "--average=3"), r"cannot be part of the average: model.weight ((2, 2), and (3, 2) at step 3)"),
        ((url, "--average=2"), "model.codes is quantized and differs"),
        ((url, "--average=2", "--only=progress"), "no model's weights to average under progress"),
        ((shutil.copytree(path, tmp_path / "copy"), "--average=2"), "neither a run nor a checkpoint in one"),
    ):
        assert message in command("export", arguments[0], tmp_path / "out", *arguments[1:], status=1)
    assert not list(tmp_path.glob("out/*"))
    with pytest.raises(CheckpointError, match="take a checkpoint as it is"):
        dcp.load({"progress": torch.ones(2)}, checkpoint_id=Source(url, average=2))


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_codes_that_change_are_refused_before_anything_is_written(tmp_path, kind):
    def quantized(code, scale):
        model = nn.Module()
        codes = torch.full((2, 2), code, dtype=torch.int8)
        getattr(model, f"register_{kind}")("codes", nn.Parameter(codes, False) if kind == "parameter" else codes)
        model.register_buffer("enabled", torch.tensor([code], dtype=torch.uint8))
        model.scale = nn.Parameter(torch.tensor(scale))
        return model

    with Checkpointer(tmp_path, state := {"model": None}) as ckpt:
        for step, (code, scale) in enumerate([(10, 0.5), (1, 1.0), (1, 2.0)]):
            state["model"] = quantized(code, scale)
            ckpt.save(step).wait()
        with pytest.raises(CheckpointError, match=r"model\.codes is quantized and differs"):
            ckpt.restore(Source(tmp_path, average=3))
        assert state["model"].scale == 2 and ckpt.step(3) == 3
    assert load(tmp_path, average=2)["model"]["scale"] == 1.5


def test_bare_parameters_and_a_model_in_a_dict_beside_a_loss_are_weights(tmp_path):
    model = nn.Linear(1, 1)
    state = {"app": {"model": model.state_dict()}, "loss": nn.CrossEntropyLoss(torch.ones(2))}
    state |= {"temperature": nn.Parameter(torch.zeros(())), "seen": torch.zeros(())}
    with Checkpointer(tmp_path, state) as ckpt:
        for step in (1, 3):
            for tensor in (model.weight, state["temperature"], state["seen"]):
                tensor.data.fill_(step)
            ckpt.save(step).wait()
    loaded = load(tmp_path, average=2)
    assert (loaded["app"]["model"]["weight"], loaded["temperature"], loaded["seen"]) == (2, 2, 3)


@pytest.mark.parametrize("reader", ["load", "restore"])
def test_a_commit_just_after_the_latest_was_chosen_gives_the_newer_average(tmp_path, monkeypatch, reader):
    def commit_first(*arguments):
        monkeypatch.undo()
        save(4)
        until(lambda: list_checkpoints(tmp_path / "run")[0].step == 2)
        return Ancestry(*arguments)

    ckpt, save = run_of(tmp_path / "run", [1, 2, 3], keep=Keep(last=3))
    source = Source(tmp_path / "run", average=3)
    model = nn.Linear(1, 1, bias=False)
    with ckpt, Checkpointer(tmp_path / "branch", {"model": model}, init_from=source) as branch:
        monkeypatch.setattr(averages, "Ancestry", commit_first)
        if reader == "load":
            model.load_state_dict(load(source)["model"])
        else:
            branch.restore()
    assert model.weight.item() == 3


def test_a_restart_gets_the_average_that_the_run_went_on_from_or_an_error(tmp_path):
    run_of(tmp_path / "run", [1, 2, 3, 4])[0].close()
    with Checkpointer(tmp_path / "branch", {"model": nn.Linear(1, 1, bias=False)}) as ckpt:
        ckpt.restore(Source(tmp_path / "run", average=3))
    assert mean(tmp_path / "branch") == 3
    shutil.rmtree(list_checkpoints(tmp_path / "run")[1].path)
    with pytest.raises(CheckpointError, match="went on from the average of steps 2, 3, 4"):
        load(tmp_path / "branch")


def test_the_others_of_an_average_are_reached_with_the_secrets_of_its_url():
    location = Location.of("ftp://user:password@host/run/checkpoints/b").sibling("a")
    assert location.target == "ftp://user:password@host/run/checkpoints/a" and "password" not in location.url
