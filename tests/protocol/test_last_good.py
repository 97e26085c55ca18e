"""Damage and mistakes cost no good checkpoint, and no reader gets an older one unawares."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from ckpt_service import CheckpointError, Keep, list_checkpoints, load
from ckpt_service.errors import StorageError
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.keeper import base_check
from ckpt_service.storage.run import Run, holds
from ckpt_service.storage.run.heads import Heads
from ckpt_service.storage.run.marks import IntentMarkers, Purpose
from ckpt_service.storage.stores import Location
from ckpt_service.storage.stores.local import LocalStore
from tests.faults.damage import flip
from tests.faults.job import Job, check_loaded
from tests.faults.schedules import Pruner, Reader, World
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.waiting import until


def steps(url):
    return [info.step for info in list_checkpoints(url)]


def save(ckpt, state, *saved, **metrics):
    for step in saved:
        state["weights"] = torch.full((50,), float(step))
        info = ckpt.save(step, metrics={"loss": 1 / step} | metrics).wait()
    return Path(info.path)


def run_of(url, *saved):
    """Returns the last checkpoint's folder."""
    with Checkpointer(url, state := {"weights": torch.zeros(50)}) as ckpt:
        return save(ckpt, state, *saved)


def test_readers_fail_on_a_damaged_latest_until_it_is_repaired(tmp_path):
    url = tmp_path / "run"
    file = flip(run_of(url, 100, 200, 300))
    with pytest.raises(CheckpointError, match=r"latest checkpoint is damaged.*ask for it with step=200"):
        load(url)
    for name in ("export", "copy"):
        assert "--step 200" in command(name, url, tmp_path / "out.pt", status=1)
    assert [info.damaged for info in list_checkpoints(url)] == [False, False, True]
    assert command("ls", url).splitlines()[-1].endswith("damaged")
    assert load(url, step="best", metric="loss")["weights"][0] == 200
    flip(file.parent)
    assert load(url)["weights"][0] == 300 and list_checkpoints(url)[-1].is_good


@pytest.mark.parametrize("finder", ["restore", "verify"])
def test_what_was_found_damaged_counts_for_no_rule_and_is_deleted_by_none(tmp_path, finder):
    damaged, state = flip(run_of(tmp_path, 100, 200, 300)).parent, {"weights": torch.zeros(50)}
    command("verify", tmp_path, status=1) if finder == "verify" else None
    with Checkpointer(tmp_path, state, keep=Keep(last=1, best=1, metric="loss")) as ckpt:
        assert ckpt.restore(step=200 if finder == "verify" else None).step == 200
        save(ckpt, state, 301, 302, loss=9)
    assert steps(tmp_path) == [200, 300, 302]
    assert "which is damaged" in command("prune", tmp_path, "--keep-last=1", "--drop-branches", with_stderr=True)
    assert steps(tmp_path) == [300, 302]
    flip(damaged)
    command("verify", tmp_path, "--structure-only")
    assert list_checkpoints(tmp_path)[0].damaged
    command("verify", tmp_path)
    command("prune", tmp_path, "--keep-last=1")
    assert steps(tmp_path) == [302] and not list((tmp_path / "marks").iterdir())


@pytest.mark.parametrize(("option", "left"), [("--json", [2, 3, 4]), ("--no-verify", [4]), ("--dry-run", [1, 2, 3, 4])])
def test_prune_reads_what_it_keeps_before_it_deletes(tmp_path, option, left):
    run_of(tmp_path, 1, 2, 3, 4)
    for info in list_checkpoints(tmp_path)[2:]:
        flip(info.path)
    said = json.loads(command("prune", tmp_path, "--keep-last=1", "--json", option))
    assert steps(tmp_path) == left
    assert len(said["checkpoints"]) == (3 if option == "--no-verify" else 1)
    assert sum(info.damaged for info in list_checkpoints(tmp_path)) == 2 * (option == "--json")


def test_what_each_rollback_leaves_behind_stays_until_the_run_has_passed_it(tmp_path):
    run_of(tmp_path, 100, 200, 400, 500)
    with Checkpointer(tmp_path, state := {"weights": torch.zeros(50)}, keep=Keep(last=2)) as ckpt:
        ckpt.restore(step=100)
        save(ckpt, state, 110, 120)
        ckpt.restore(step=110)
        for step, left in ((111, [500, 110, 120, 111]), (500, [500, 111, 500]), (501, [500, 501])):
            save(ckpt, state, step)
            until(lambda left=left: steps(tmp_path) == left)


def test_a_rollback_that_fails_on_a_full_disk_pins_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise StorageError("no space left")

    with Checkpointer(tmp_path, state := {"weights": torch.zeros(50)}) as ckpt:
        save(ckpt, state, 1, 2)
        monkeypatch.setattr(Heads, "write", full)
        with pytest.raises(CheckpointError, match="could not record it"):
            ckpt.restore(step=1)
        command("prune", tmp_path, "--keep-last=1")
        assert steps(tmp_path) == [2]


def test_the_mark_of_a_restore_that_was_killed_lapses_though_no_job_has_taken_over(tmp_path):
    run_of(tmp_path, 1, 2)
    IntentMarkers(run := Run(Location.of(tmp_path).open()), "000001").add(Purpose.RESTORING, run.attempts()[:1])
    for age_s, left in ((0, [1, 2]), (1201, [2])):
        os.utime(next((tmp_path / "marks").iterdir()), (time.time() - age_s,) * 2)
        command("prune", tmp_path, "--keep-last=1")
        assert steps(tmp_path) == left


@pytest.mark.parametrize("restarts", [False, True])
def test_a_save_that_was_killed_before_its_manifest_is_unfinished_and_is_cleared(tmp_path, restarts):
    (killed := run_of(tmp_path, 1, 2)).joinpath("manifest").unlink()
    assert "that save is unfinished" in command("verify", tmp_path, with_stderr=True)
    command("prune", tmp_path)
    assert killed.exists(), "its job may be about to commit it"
    if restarts:
        with Checkpointer(tmp_path, state := {"weights": torch.zeros(50)}) as ckpt:
            save(ckpt, state, ckpt.restore().step + 1)
    command("prune", tmp_path, *([] if restarts else ["--abandoned-after=0"]))
    assert not killed.exists() and load(tmp_path)["weights"][0] == 1 + restarts


@pytest.mark.parametrize("may_write", [True, False])
def test_a_reader_beside_a_job_that_keeps_one_never_gets_the_milestone(tmp_path, monkeypatch, may_write):
    if not may_write:
        monkeypatch.setattr(holds, "hold_for_reading", lambda _: None)
    with World(tmp_path) as world:
        world.steps = -1
        trainer = world.trainer(Keep(last=1, every_steps=1000), saves=2)
        for point in itertools.count(step=2):
            reader, newest = Reader(world), world.steps
            reader.points.at(point, trainer.save)
            assert reader.load() >= newest
            if reader.points.passed <= point:
                break
        trainer.save()
        assert point > 20 and world.check() == [0, world.steps]


def test_a_read_only_restore_beside_such_a_job_holds_its_checkpoint(tmp_path, monkeypatch):
    state, read_into = {"weights": torch.zeros(50)}, LocalStore.read_into
    with Checkpointer(tmp_path, state, keep=Keep(last=1, every_steps=10)) as ckpt:
        save(ckpt, state, 10, 11)

        def read_after_a_save(*arguments):
            monkeypatch.undo()
            save(ckpt, state, 12)
            ckpt._rank.session.coordinator.call(Coordinator.retain)
            return read_into(*arguments)

        monkeypatch.setattr(LocalStore, "read_into", read_after_a_save)
        with Checkpointer(tmp_path, read := {"weights": torch.zeros(50)}, read_only=True) as reader:
            assert (reader.restore().step, read["weights"][0], steps(tmp_path)) == (11, 11, [10, 11, 12])
        save(ckpt, state, 13)
    assert steps(tmp_path) == [10, 13]


def test_a_long_read_renews_its_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(holds, "LEASE_S", 1)
    with holds.held(Location.of(run_of(tmp_path, 1)).open()):
        (mark,) = (tmp_path / "marks").glob("*.reading-1s*[!p]")
        first = mark.stat().st_mtime_ns
        until(lambda: mark.stat().st_mtime_ns > first)
    assert not mark.exists()


def test_a_pruning_that_does_not_wait_for_a_commit_leaves_it_whole_or_not_at_all(tmp_path):
    for point in itertools.count(step=2):
        with World(tmp_path / str(point)) as world:
            trainer, pruner = world.trainer(saves=1), Pruner(world)
            trainer.points.at(point, lambda pruner=pruner: pruner.prune(Keep()))
            try:
                trainer.save()
            except CheckpointError as error:
                assert "pruned as abandoned" in str(error)
            assert world.check() == [1, 2][: 1 + world.events[-1].is_acknowledged]
            if trainer.points.passed <= point:
                break
    assert point > 20


BASE_HARMS = {
    "its folder": shutil.rmtree,
    "its index": lambda folder: (folder / "index").write_bytes(b"x"),
    "a part": lambda folder: (folder / "rank-00001.part").unlink(),
    "a data file": lambda folder: max(folder.glob("*.data")).unlink(),
    "a byte": flip,
}


@pytest.mark.parametrize("harm", BASE_HARMS)
def test_no_save_is_acknowledged_on_a_base_that_has_lost_something_and_the_next_is_whole(tmp_path, harm):
    with Job(Location.of(tmp_path), Keep(last=2), incremental=True) as job:
        base = job.open().save(5).path
        assert job.save(6).base == base
        BASE_HARMS[harm](Path(base))
        with pytest.raises(CheckpointError, match="its base is not sound"):
            job.save(7)
        assert not any(info.is_good for info in list_checkpoints(tmp_path))
        whole = job.save(8)
        assert (whole.base, job.save(9).base) == (None, whole.path)
    check_loaded(load(tmp_path), 9)


def test_a_large_base_is_reread_a_stretch_at_each_save(tmp_path, monkeypatch):
    monkeypatch.setattr(base_check, "REREAD_BYTES", 1 << 20)
    monkeypatch.setattr(base_check, "_WINDOW_BYTES", 1 << 19)
    with Checkpointer(tmp_path, {"frozen": torch.ones(5 << 18)}, incremental=True) as ckpt:
        flip(ckpt.save(0).wait().path)  # in its third MiB
        ckpt.save(1).wait(), ckpt.save(2).wait()
        with pytest.raises(CheckpointError, match="fail their checksum"):
            ckpt.save(3).wait()
