"""What DCP's functions do to a path that holds a checkpoint, a run or a save under way."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import checkpoint as stock
from torch.testing import assert_close

import ckpt_service
from ckpt_service import CheckpointError, Source, list_checkpoints
from ckpt_service.integrations import dcp
from ckpt_service.storage.run import Writer, drop_in
from tests.support import local
from tests.support.frameworks.dcp import EXACT, close_services, nested
from tests.support.stores.gated import Gate
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("cold")


def test_one_service_saves_to_many_paths_and_overwrites_ours_or_dcps(tmp_path, s3_url, opened):
    stock.save(nested(9), checkpoint_id=tmp_path / "b")
    paths = [tmp_path / "a", s3_url, tmp_path / "b", tmp_path / "a", s3_url, tmp_path / "gone", tmp_path / "gone"]
    for seed, path in enumerate(paths):
        if (tmp_path / "gone").exists():
            shutil.rmtree(tmp_path / "gone")
        assert dcp.save(nested(seed), checkpoint_id=path).state_dict_metadata["w"].size == (4, 3)
        dcp.load(state := nested(99), checkpoint_id=path)
        assert_close(state, nested(seed), **EXACT)
    assert all(len(list_checkpoints(path)) == 1 for path in paths)
    assert len(opened) == 1
    with pytest.raises(CheckpointError, match="already exists"):
        dcp.save(nested(0), storage_writer=stock.FileSystemWriter(tmp_path / "a", overwrite=False))


def loaded(path):
    dcp.load(state := nested(99), checkpoint_id=path)
    return state


def test_dcps_own_files_are_never_deleted_and_the_newer_checkpoint_is_the_one_that_is_read(tmp_path):
    gate, path = Gate(tmp_path), tmp_path / "run"
    stock.save(nested(1), checkpoint_id=path)
    files = {file: file.read_bytes() for file in path.iterdir()}
    gate.fail()
    with pytest.raises(CheckpointError, match="the gate is shut"):
        dcp.save(nested(2), checkpoint_id=Source(gate.url, storage_options=gate.options))
    assert_close(loaded(path), nested(1), **EXACT)
    dcp.save(nested(3), checkpoint_id=path)
    assert files == {file: file.read_bytes() for file in files}
    assert_close(loaded(shutil.copytree(path, tmp_path / "moved", copy_function=shutil.copy)), nested(3), **EXACT)
    stock.save(nested(4), checkpoint_id=path)
    assert_close(loaded(path), nested(4), **EXACT)


def save_in_the_background(*args, **options):
    return dcp.async_save(*args, **options).result()


@pytest.mark.parametrize("save", [dcp.save, save_in_the_background])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_in_the_folder_changes_once_a_save_has_ended(tmp_path, save, fails):
    gate, path = Gate(tmp_path), tmp_path / "run"
    gated = Source(gate.url, storage_options=gate.options)
    dcp.save(nested(1), checkpoint_id=path)
    gate.slow_down()
    if fails:
        gate.fail()
    with pytest.raises(CheckpointError, match="the gate is shut") if fails else nullcontext():
        save(nested(2), checkpoint_id=gated)
    files = sorted(path.rglob("*"))
    close_services()
    assert sorted(path.rglob("*")) == files
    assert len(list(path.glob("checkpoints/*"))) == 1
    assert_close(loaded(path), nested(1 if fails else 2), **EXACT)


def test_a_failure_is_raised_though_its_remains_cannot_be_deleted_for_now(tmp_path, monkeypatch):
    gate, may_delete = Gate(tmp_path), threading.Event()
    monkeypatch.setattr(Writer, "abandon", lambda *_: may_delete.wait())
    monkeypatch.setattr(dcp, "_CLEARING_S", 0.1)
    gate.fail()
    try:
        future = dcp.async_save(nested(1), checkpoint_id=Source(gate.url, storage_options=gate.options))
        assert "the gate is shut" in str(future.exception(timeout=60))
    finally:
        may_delete.set()


@pytest.mark.parametrize("is_first_save", [True, False])
def test_a_checkpointers_run_is_refused_and_its_job_goes_on(tmp_path, is_first_save):
    if not is_first_save:
        dcp.save({}, checkpoint_id=tmp_path / "other")
    with local.Checkpointer(tmp_path / "run", {"a": 1}) as ckpt:
        ckpt.save(0).wait()
        with pytest.raises(CheckpointError, match="is the run of a Checkpointer"):
            dcp.save({"a": 2}, checkpoint_id=tmp_path / "run")
        ckpt.save(1).wait()
    assert [info.step for info in list_checkpoints(tmp_path / "run")] == [0, 1]


def test_overwrite_false_holds_against_a_save_under_way_and_not_against_one_that_failed(tmp_path):
    gate, writer = Gate(tmp_path), stock.FileSystemWriter(tmp_path / "run", overwrite=False)
    gated = Source(gate.url, storage_options=gate.options)
    gate.fail()
    with pytest.raises(CheckpointError, match="the gate is shut"):
        dcp.save(nested(1), checkpoint_id=gated, storage_writer=writer)
    gate.open()
    with ThreadPoolExecutor(1) as thread, gate.holding():
        first = dcp.async_save(nested(2), checkpoint_id=gated, storage_writer=writer)
        second = thread.submit(dcp.save, nested(3), writer)
        until(gate.is_holding)
    assert "already exists" in str(second.exception()) and first.result()
    assert_close(loaded(tmp_path / "run"), nested(2), **EXACT)


def test_overwrite_false_waits_for_the_save_of_another_process(tmp_path, monkeypatch):
    dcp.save(nested(1), checkpoint_id=tmp_path)
    (manifest,) = tmp_path.glob("checkpoints/*/manifest")
    manifest.rename(tmp_path / "late")
    commit = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: (tmp_path / "late").rename(manifest))
    monkeypatch.setattr(drop_in, "time", commit)
    monkeypatch.setattr(drop_in, "QUIET_S", 600)
    with pytest.raises(CheckpointError, match="already exists"):
        dcp.save(nested(2), stock.FileSystemWriter(tmp_path, overwrite=False))
    assert_close(loaded(tmp_path), nested(1), **EXACT)


def test_a_save_that_has_diverged_does_not_replace_the_good_one_at_its_path(tmp_path):
    for value in (1.0, torch.nan):
        dcp.save({"w": torch.full([2], value), "mask": torch.tensor(-torch.inf)}, checkpoint_id=tmp_path)
    good, _ = list_checkpoints(tmp_path)
    with pytest.raises(CheckpointError, match=f"has diverged.*{good.path}: give that path"):
        dcp.load({"w": torch.zeros(2)}, checkpoint_id=tmp_path)
    dcp.load(state := {"w": torch.zeros(2)}, checkpoint_id=good.path)
    assert state["w"].tolist() == [1, 1]


def test_a_failed_save_keeps_what_the_path_held_and_the_next_save_works(tmp_path):
    dcp.save(nested(1), checkpoint_id=tmp_path / "a")
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="file"):
        dcp.async_save(nested(2), checkpoint_id=tmp_path / "file/a").result()
    with pytest.raises(CheckpointError, match="function"):
        dcp.save({"f": lambda: 1}, checkpoint_id=tmp_path / "a")
    dcp.save(nested(3), checkpoint_id=tmp_path / "b")
    assert_close([ckpt_service.load(tmp_path / name) for name in "ab"], [nested(1), nested(3)], **EXACT)
