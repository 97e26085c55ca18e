"""Retention, and the commands that look into checkpoints."""

import json
import logging
import math
import os
import shutil
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ckpt_service import CheckpointError, Keep, Source, list_checkpoints, load
from ckpt_service.format.manifest import Position
from ckpt_service.protocol.coordinator.reporting import recorder
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.run.retention import retained
from ckpt_service.storage.run.run import Attempt, Run
from ckpt_service.storage.stores.local import LocalStore
from ckpt_service.storage.stores.location import Location
from tests.faults.schedules import Process, World
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.stores.gated import Gate
from tests.support.waiting import until
from tests.support.zoo import build

KINDS = ("checkpoints", "abandoned", "unfinished")
LOSSES = {5: 3.0, 10: 1.0, 15: math.nan, 22: 2.0, 25: 9.0, 29: 4.0}


@pytest.mark.parametrize(
    ("keep", "steps"),
    [
        (Keep(last=2), [25, 29]),
        (Keep(every_steps=10), [10, 22, 29]),
        (Keep(best=2, metric="loss"), [10, 22, 29]),
        (Keep(best=1, metric="loss", mode="max"), [25, 29]),
        (Keep(last=2, every_steps=20, best=1, metric="loss"), [10, 22, 25, 29]),
        (Keep(best=1, metric="lsos"), list(LOSSES)),
    ],
)
def test_the_union_is_kept_and_always_the_latest(keep, steps):
    metrics = {Attempt(Position(1, step), step): {"loss": loss} for step, loss in LOSSES.items()}
    parents = dict(zip(metrics, [None, *metrics], strict=False))
    assert sorted(attempt.step for attempt in retained(keep, metrics, list(metrics)[::-1], parents)) == steps


def test_a_commit_waits_for_no_deletion_and_a_restore_picks_nothing_that_is_about_to_go(tmp_path, monkeypatch):
    may_delete, delete, state = threading.Event(), LocalStore.delete, {"weights": torch.zeros(3)}
    monkeypatch.setattr(LocalStore, "delete", lambda *args: may_delete.wait() and delete(*args))
    with Checkpointer(tmp_path, state, keep=Keep(last=1)) as ckpt, ThreadPoolExecutor(1) as thread:
        try:
            assert [ckpt.save(step).wait(30).step for step in (1, 2, 3)] == [1, 2, 3]
            assert [info.step for info in list_checkpoints(tmp_path)] == [1, 2, 3]
            restoring = thread.submit(ckpt.restore, step=1)
            assert not futures.wait([restoring], 0.3).done
        finally:
            may_delete.set()
        with pytest.raises(CheckpointError, match="step 1"):
            restoring.result()
    assert [info.step for info in list_checkpoints(tmp_path)] == [3]


def test_keep_follows_a_rollback_and_spares_what_is_not_ours(tmp_path):
    gate, state = Gate(tmp_path), {"weights": torch.zeros(3)}

    def save(step, kept=()):
        state["weights"].fill_(step)
        path = ckpt.save(step).wait().path
        until(lambda: [info.step for info in list_checkpoints(gate.url)] == [*kept, step])
        return Path(path.removeprefix("gated://"))

    with Checkpointer(gate.url, state, keep=Keep(last=2), storage_options=gate.options) as ckpt:
        first = save(1)
        (first / "rank-notes.txt").write_text("mine")
        save(2, kept=[1])
        save(3, kept=[2])
        gate.fail()
        with pytest.raises(CheckpointError, match="the gate is shut"):
            save(4)
        gate.open()
        ckpt.restore(step=2)
        save(5, kept=[2])
    assert load(gate.url, step=2)["weights"].tolist() == [2] * 3
    assert [file.name for file in first.iterdir()] == ["rank-notes.txt"]
    assert len(list(first.parent.iterdir())) == 3


def test_prune_beside_a_live_job_spares_the_latest_a_save_in_progress_and_what_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_EVERY_S", 3600)  # so that the job changes no file while it is held
    gate, state = Gate(tmp_path), {"weights": torch.zeros(3)}
    url, folder = tmp_path / "run", tmp_path / "run/checkpoints"

    def prune(*options):
        found = json.loads(command("prune", url, "--json", *options))
        return [[Attempt.parse(Path(path).name).step for path in found[key]] for key in KINDS]

    (folder / "000000-000001-step-90").mkdir(parents=True)
    for name in ("rank-00000-00000.data", "notes.txt"):
        (folder / "000000-000001-step-90" / name).write_text("left by an older job")
    with Checkpointer(gate.url, state, storage_options=gate.options) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step).wait()
        ckpt.restore(step=3)
        IntentMarkers(run := Run(Location.of(url).open()), "000001").add(Purpose.RESTORING, run.attempts()[1:2])
        gate.hold()
        pending = ckpt.save(5)
        until(gate.is_holding)
        until((url / "records/000001").exists)
        (folder / "000001-000006-step-5").mkdir(exist_ok=True)
        (folder / "000001-000006-step-5/rank-00000-00001.data").touch()
        before = sorted(url.rglob("*"))
        assert prune("--keep-last=1", "--dry-run") == [[2], [90], [5]], "a rollback has left step 4 behind"
        assert sorted(url.rglob("*")) == before
        assert prune() == [[], [90], [5]]
        assert prune("--keep-last=1") == [[2], [], [5]]
        gate.open()
        pending.wait()
        gate.hold()
        pending = ckpt.save(6)
        until(gate.is_holding)
        (folder / "000001-000007-step-6/rank-00000-00001.data").touch()
        assert prune("--abandoned-after=0") == [[], [6], []]
        gate.open()
        with pytest.raises(CheckpointError, match="pruned as abandoned"):
            pending.wait()
    assert [info.step for info in list_checkpoints(url)] == [1, 3, 4, 5]
    assert os.listdir(folder / "000000-000001-step-90") == ["notes.txt"]
    assert "there is no run at" in command("prune", tmp_path / "typo", status=1)


def steps_of(url):
    return [info.step for info in list_checkpoints(url)]


RESTORES = {
    "copy": lambda ckpt, paths: ckpt.restore(shutil.copytree(paths[10], Path(paths[10]).parents[2] / "backup")),
    "start_step": lambda ckpt, paths: ckpt.restore(Source(paths[10], start_step=10)),
    "keys": lambda ckpt, paths: ckpt.restore(Source(paths[10], keys={"weights": "weights"})),
    "only": lambda ckpt, paths: ckpt.restore(step=4, only=["weights"]),
    "rollback": lambda ckpt, paths: ckpt.restore(step=4),
}


@pytest.mark.parametrize("how", RESTORES)
def test_no_restore_costs_a_milestone_or_the_best_and_each_deletion_is_logged(tmp_path, caplog, how):
    caplog.set_level(logging.INFO, "ckpt_service")
    url, keep = tmp_path / "run", Keep(last=2, every_steps=4, best=1, metric="loss")
    with Checkpointer(url, {"weights": torch.ones(2)}, keep=keep) as ckpt:
        paths = {step: ckpt.save(step, metrics={"loss": abs(step - 5)}).wait().path for step in range(1, 11)}
        RESTORES[how](ckpt, paths)
        for step in (11, 12, 13, 14):
            paths[step] = ckpt.save(step, metrics={"loss": 9}).wait().path
    assert steps_of(url) == [4, 5, 8, 11, 12, 13, 14]
    rules = "it is not among the last 2, nor the first after a multiple of 4 steps, nor among the best 1 by loss"
    assert sorted(line for line in caplog.messages if line.startswith("removed")) == [
        f"removed {paths[step]}: {'a restore left it behind, and ' * (step > 8)}{rules}"
        for step in (1, 2, 3, 6, 7, 9, 10)
    ]
    assert f"{paths[8]}: a restore left it behind" in command("prune", url, "--drop-branches")
    assert steps_of(url) == [4] * (how in ("only", "rollback")) + [11, 12, 13, 14]


def test_with_keep_a_runs_folder_stays_bounded_through_kills_and_restores(tmp_path, monkeypatch):
    for module in ("storage.run.record", "protocol.coordinator.reporting.recorder"):
        monkeypatch.setattr(f"ckpt_service.{module}.MAX_JOBS", 2)
    counts = []
    with World(tmp_path) as world:
        for _ in range(5):
            trainer = world.trainer(Keep(last=2), saves=2)
            for step in (world.steps - 1, None, None):
                trainer.restore(step)
            trainer.save()
            world.disturb(trainer, trainer.save, 3, "kill")
            assert len(Run(Location.of(tmp_path).open()).attempts()) == 3
            world.check()
            counts.append(sum(path.is_file() and "checkpoints" not in path.parts for path in tmp_path.rglob("*")))
        world.trainer(Keep(last=2))
        assert len(list((tmp_path / "checkpoints").iterdir())) == 2
        world.check()
    assert max(counts) == counts[1] <= 8
    command("verify", tmp_path)


def test_a_reader_starts_again_when_the_writer_deletes_a_head_under_it(tmp_path):
    with World(tmp_path) as world:
        trainer = world.trainer(Keep(last=3), saves=3)
        trainer.restore(2)
        for point in range(12):
            reader = Process(world)
            reader.points.at(point, lambda: trainer.restore(2))
            assert next(Run(reader.location.open()).lineage()).step == 2


@pytest.fixture
def checkpoint(cpu_ranks):
    def save(rank):
        job = build(rank, "fsdp2")
        job.train(1)
        return rank.save(job.state, step=8)

    return Path(cpu_ranks(2, save)[0])


def test_show_lists_tensors_and_their_pieces(checkpoint):
    shown = json.loads(command("show", checkpoint, "--json"))
    assert (shown["step"], shown["keys"]) == (8, {"model": "module", "optimizer": "optimizer"})
    assert sum(tensor["nbytes"] for tensor in shown["tensors"]) == shown["nbytes"]
    rows = [" ".join(line.split()) for line in command("show", checkpoint.parents[1]).splitlines()]
    assert "optimizer.model.embed.weight.exp_avg float32 [13, 7] 364 B elementwise 2 box" in rows


def test_verify_finds_any_object_flipped_cut_or_missing(checkpoint):
    assert command("verify", checkpoint) == f"ok       {checkpoint}\n"
    for file in sorted(checkpoint.iterdir()):
        sound = file.read_bytes()
        for damaged in (sound[:-1] + bytes([sound[-1] ^ 1]), sound[:-1], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            said = command("verify", checkpoint, status=1)
            assert file.name in said
            assert not file.name.startswith("rank-") or "model.embed.weight" in said
            is_flipped_data = file.suffix == ".data" and len(damaged or "") == len(sound)
            command("verify", checkpoint, "--structure-only", status=0 if is_flipped_data else 1)
        file.write_bytes(sound)
