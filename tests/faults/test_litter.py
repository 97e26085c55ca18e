"""The staged files that a killed process leaves in a run on a disk."""

import os
import time
import uuid

import pytest

from ckpt_service import Keep, load
from ckpt_service.storage.run import LAPSE_S
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.support.offline import command


def leave(folder, name, age_s):
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / name).touch()
    os.utime(file, (time.time() - age_s,) * 2)
    return file


def leave_staged(folders, age_s):
    return {leave(folder, f".name.{uuid.uuid4().hex}.tmp", age_s) for folder in folders}


def own_folders(run):
    return [run / name for name in ("epochs", "heads", "marks", "records", "pointers/000001-000099-step-9")]


def start_a_job(run):
    with Job(Location.of(run)) as job:
        job.open()


def prune(run):
    command("prune", run, "--keep-last=5")


@pytest.mark.parametrize("clear", [start_a_job, prune])
def test_old_staged_files_go_from_every_folder_and_a_live_writers_and_the_users_stay(tmp_path, clear):
    with Job(Location.of(tmp_path)) as job:
        job.open().save(1)
    folders = [*own_folders(tmp_path), *tmp_path.glob("checkpoints/*")]
    leave_staged(folders, LAPSE_S + 60)
    kept = leave_staged(folders, LAPSE_S / 2) | {leave(folder, ".notes.tmp", 2 * LAPSE_S) for folder in folders}
    clear(tmp_path)
    assert set(tmp_path.rglob("*.tmp")) == kept
    check_loaded(load(tmp_path), 1)


def test_a_job_with_rules_clears_them_as_they_lapse_and_a_dry_run_does_not(tmp_path):
    with Job(Location.of(tmp_path), Keep(last=1)) as job:
        job.open().save(1)
        left = leave_staged(own_folders(tmp_path), LAPSE_S + 60)
        command("prune", tmp_path, "--keep-last=1", "--dry-run")
        assert all(file.exists() for file in left)
        job.save(2)
    assert not list(tmp_path.rglob("*.tmp")) and not list(tmp_path.glob("pointers/*"))


def test_a_new_mark_has_no_staged_file_that_a_kill_could_leave(tmp_path, monkeypatch):
    seen = set()
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (seen.update(os.listdir(tmp_path)), sync(descriptor)))
    Location.of(tmp_path).open().put("mark", b"")
    assert seen == {"mark"}
