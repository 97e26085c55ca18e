"""Nothing deletes a pinned checkpoint or its base."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ckpt_service import CheckpointError, Keep, list_checkpoints, load, pin, unpin
from ckpt_service.storage.run import pinning, pins
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.run.pruning import Pruner
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.stores.location import Location
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.waiting import until


def steps(url):
    return [info.step for info in list_checkpoints(url)]


def saved(url, *numbers):
    with Checkpointer(url, state := {"weights": None}) as ckpt:
        for step in numbers:
            state["weights"] = torch.full([3], float(step))
            ckpt.save(step, metrics={"loss": abs(step - 2)}).wait()
    return Run(Location.of(url).open())


def test_a_pinned_checkpoint_and_its_base_outlast_keep_and_prune_until_it_is_unpinned(url):
    model = torch.nn.ModuleList([torch.nn.Linear(512, 512).requires_grad_(False), torch.nn.Linear(2, 2)])
    with Checkpointer(url, {"model": model}, keep=Keep(last=1), incremental=True) as ckpt:
        base = ckpt.save(1).wait()
        model[1].weight.data.fill_(2)
        assert ckpt.save(2).wait().base == base.path
        frozen = model[0].weight.clone()
        assert pin(url, step=2, reason="for the paper").pin == "for the paper"
    with Checkpointer(url, {"model": model}, keep=Keep(last=1)) as ckpt:
        ckpt.restore(step=1)
        for step in (3, 4):
            assert ckpt.save(step).wait().base is None
    command("prune", url, "--keep-last=1", "--drop-branches")
    assert [(info.step, info.pin) for info in list_checkpoints(url)] == [(1, None), (2, "for the paper"), (4, None)]
    weights = load(url, step=2)["model"]
    assert weights["0.weight"].equal(frozen) and weights["1.weight"].eq(2).all()
    command("verify", url)
    assert unpin(url, step=2) == [list_checkpoints(url)[1].path]
    assert unpin(url, step=2) == []
    command("prune", url, "--keep-last=1")
    assert steps(url) == [4]


def test_a_pinned_checkpoint_that_has_diverged_stays(tmp_path):
    weights = torch.nn.Parameter(torch.ones(2))
    with Checkpointer(tmp_path, {"weights": weights}) as ckpt:
        ckpt.save(1).wait()
        weights.data.fill_(math.nan)
        for step in (2, 3, 4):
            ckpt.save(step).wait()
            if step == 2:
                pin(tmp_path, step=2)
        ckpt.restore()
    assert steps(tmp_path) == [1, 2, 4]


def test_the_commands_pin_by_step_by_path_and_by_score_and_show_the_reason_as_text(tmp_path):
    saved(tmp_path, 1, 2, 3)
    first, second, _ = list_checkpoints(tmp_path)
    assert "PIN" not in command("ls", tmp_path)
    reason = "für <b>Ω</b>\n\x1b[2J"
    assert first.path in command("pin", first.path, "--reason", reason)
    assert json.loads(command("pin", tmp_path, "--step=1", "--json"))["pin"] == reason, "it keeps its reason"
    assert second.path in command("pin", tmp_path, "--step=best", "--metric=loss")
    _, *rows = command("ls", tmp_path).splitlines()
    assert rows[0].endswith(r"pinned: für <b>Ω</b>\n\x1b[2J") and rows[1].endswith("pinned") and len(rows) == 3
    assert "pinned: für" in command("show", first.path)
    assert [info["pin"] for info in json.loads(command("ls", tmp_path, "--json"))] == [reason, "", None]
    command("report", tmp_path, "--html", tmp_path / "page.html")
    assert "pinned: für &lt;b&gt;" in (tmp_path / "page.html").read_text()
    assert "The pinned steps are: 1, 2" in command("unpin", tmp_path, status=1)
    assert first.path in command("unpin", first.path)
    assert json.loads(command("unpin", tmp_path, "--step=2", "--json")) == {"unpinned": [second.path]}


def test_what_cannot_be_pinned_is_refused_and_leaves_nothing(tmp_path):
    saved(url := tmp_path / "run", 1)
    command("copy", url, tmp_path / "copy")
    for arguments, message in (
        ((url, "--step=7"), "no checkpoint of step 7; it has 1"),
        ((tmp_path / "copy",), "neither a run nor a checkpoint in one"),
        ((tmp_path / "typo",), "neither a run nor a checkpoint in one"),
        ((url / "checkpoints/000001-000009-step-9",), "there is no checkpoint at"),
        ((url, "--reason", "x" * 1001), "up to 1,000 characters"),
    ):
        assert message in command("pin", *arguments, status=1)
    assert not list(tmp_path.rglob("pins"))


def test_a_pin_that_is_damaged_still_counts_and_verify_names_it_or_a_checkpoint_that_is_gone(tmp_path):
    saved(tmp_path, 1, 2, 3)
    first, second = (Path(pin(tmp_path, step=step, reason="why").path) for step in (1, 2))
    (tmp_path / "pins" / first.name).write_bytes(b"rot")
    command("prune", tmp_path, "--keep-last=1")
    assert [info.pin for info in list_checkpoints(tmp_path)] == ["(the reason cannot be read)", "why", None]
    shutil.rmtree(second)
    output = command("verify", tmp_path, status=1)
    assert "pin step 1 again" in output and "is pinned, but is gone" in output
    pin(tmp_path, step=1, reason="again")
    assert unpin(tmp_path, step=2) == [str(second)]
    command("verify", tmp_path)


@pytest.mark.parametrize("deleter", ["Keep", "prune"])
@pytest.mark.parametrize("moment", ["before the mark", "before the look", "after the look"])
def test_a_pin_beside_a_deletion_either_holds_or_fails(tmp_path, monkeypatch, deleter, moment):
    run = saved(tmp_path, 1, 2)
    add = IntentMarkers.add
    look = Pruner._still_unwanted
    pinning_thread = ThreadPoolExecutor(1)
    outcomes = []

    def pin_at(now):
        if now == moment and not outcomes:
            outcomes.append(pinning_thread.submit(pin, tmp_path, step=1))
            until(lambda: pins.attempts(run))

    def marking(markers, purpose, attempts):
        if purpose is Purpose.DELETING:
            pin_at("before the mark")
        add(markers, purpose, attempts)

    def looking(*arguments):
        pin_at("before the look")
        going = look(*arguments)
        pin_at("after the look")
        return going

    monkeypatch.setattr(IntentMarkers, "add", marking)
    monkeypatch.setattr(Pruner, "_still_unwanted", looking)
    if deleter == "prune":
        command("prune", tmp_path, "--keep-last=1")
    else:
        with Checkpointer(tmp_path, {"weights": torch.zeros(3)}, keep=Keep(last=1)) as ckpt:
            ckpt.save(ckpt.restore().step + 1).wait()
    pinning_thread.shutdown()
    if moment == "after the look":
        with pytest.raises(CheckpointError, match="was being removed before it could be pinned"):
            outcomes[0].result()
        assert 1 not in steps(tmp_path) and not pins.attempts(run)
    else:
        assert outcomes[0].result().step == 1
        assert load(tmp_path, step=1)["weights"].tolist() == [1] * 3


def test_a_pin_does_not_promise_what_a_stalled_deletion_may_yet_take(tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "_DECISION_S", 0.1)
    run = saved(tmp_path, 1, 2)
    IntentMarkers(run, "stalled").add(Purpose.DELETING, run.attempts()[:1])
    for _ in range(2):  # the second finds a pin there, as another rank would
        with pytest.raises(CheckpointError, match="may have come too late"):
            pin(tmp_path, step=1)
