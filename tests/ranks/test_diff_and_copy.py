"""`diff` sees through layouts and formats, and `copy` can be run again."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner

from ckpt_service import PerRank, load
from ckpt_service.cli.main import main
from ckpt_service.interop.convert import comparing
from ckpt_service.storage.run import copying
from ckpt_service.storage.stores import Folder
from tests.support import local, zoo
from tests.support.offline import command


def differences(*arguments):
    result = CliRunner().invoke(main, ["diff", *map(str, arguments), "--json"], catch_exceptions=False)
    found = {item["name"]: item for item in json.loads(result.stdout)["differences"]}
    assert result.exit_code == bool(found)
    return found


def test_layouts_and_other_tools_files_are_equal_until_one_element_is_not(cpu_ranks, tmp_path, monkeypatch):
    def save(rank, layout, source=None):
        job = zoo.build(rank, layout, seed=7 * bool(source))
        rank.restore(job.state, source) if source else job.train(1, 2)
        return rank.save(job.state)

    monkeypatch.setattr(comparing, "BATCH_ELEMENTS", 16)
    first = cpu_ranks(2, save, "fsdp1")[0]
    second = cpu_ranks(3, save, "fsdp2", first)[0]
    command("export", first, tmp_path / "state.pt")
    command("export", first, tmp_path / "model")
    assert differences(first, second) == differences(second, tmp_path / "state.pt") == {}
    assert differences(second, tmp_path / "model", "--only", "model") == {}
    state = load(first)
    state["model"]["blocks.1.up.weight"][9, 6] += 0.5
    state["model"]["gain"], state["model"]["more"] = state["model"]["gain"].double(), torch.zeros(1)
    state["optimizer"]["param_groups"][0]["lr"] = 5
    torch.save(state, tmp_path / "changed.pt")
    found = differences(second, tmp_path / "changed.pt")
    assert found["model.blocks.1.up.weight"]["largest"] == pytest.approx(0.5)
    assert {name: item["how"] for name, item in found.items()} == {
        "model.blocks.1.up.weight": "differs in 1 of 70 elements, by up to 0.5",
        "model.gain": "has the dtypes float32 and float64",
        "model.more": "only in the second",
        "optimizer.settings.lr": "is 0.01 and 5",
    }


def test_each_ranks_own_values_and_buffers_are_compared(cpu_ranks):
    def save(rank, bump):
        (norm := torch.nn.BatchNorm1d(2)).running_mean += rank.number * (1 + bump)
        return rank.save({"norm": norm, "own": PerRank({"seen": rank.number * (1 + bump)})})

    paths = [cpu_ranks(2, save, bump)[0] for bump in (0, 0, 1)]
    assert differences(*paths[:2]) == {} and differences(*paths[1:]).keys() == {"norm.running_mean", "own.1.seen"}


def test_nan_equals_itself_and_trouble_has_a_status_of_its_own(tmp_path):
    with local.Checkpointer(tmp_path, state := {"w": torch.tensor([torch.nan, 0.0]), "text": "a"}) as ckpt:
        for step, change in enumerate(({}, {}, {"w": torch.tensor([1.0, -0.0]), "text": "\x1b"})):
            state.update(change)
            ckpt.save(step).wait()
    assert "0 differences; 2 compared" in command("diff", tmp_path, tmp_path, "--first-step=0", "--second-step=1")
    text = command("diff", tmp_path, tmp_path, "--first-step=0", status=1)
    assert "w differs in 2 of 2 elements, by up to inf" in text and "\x1b" not in text
    assert "no checkpoint" in command("diff", tmp_path, tmp_path / "nothing", status=2)


def test_a_copy_that_was_killed_at_any_write_is_finished_by_the_same_command(tmp_path, s3_url, monkeypatch):
    with local.Checkpointer(s3_url, {"w": torch.arange(9)}) as ckpt:
        ckpt.save(1)
    killed = []

    def leaving_copies(write):
        def write_and_copy(folder, name, data):
            result = write(folder, name, data)
            if folder.name != "marks":
                killed.append(shutil.copytree(folder.path, tmp_path / str(len(killed))))
            return result

        return write_and_copy

    with monkeypatch.context() as patch:
        for method in ("put", "create"):
            patch.setattr(Folder, method, leaving_copies(getattr(Folder, method)))
        command("copy", s3_url, tmp_path / "whole")
    assert len(killed) == 5
    for folder in killed:
        command("copy", s3_url, folder)
        assert load(folder)["w"].tolist() == list(range(9)) and not (folder / copying.UNDER_WAY).exists()
    (tmp_path / "whole/manifest").unlink()
    assert "is not empty" in command("copy", s3_url, tmp_path / "whole", status=1)
