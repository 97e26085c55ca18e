"""Failures, kills and races at every storage operation."""

import dataclasses
import functools
import itertools
import os
import signal
import sys
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import torch

from ckpt_service import CheckpointError, Keep, list_checkpoints, load
from ckpt_service.format.index import INDEX
from ckpt_service.format.part import data_name, part_name
from ckpt_service.storage.run.pruning import prune
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.run.writer import Writer
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.faults.schedules import Pruner, Trainer, World, run_schedule
from tests.faults.stores import CountingLocation
from tests.support.offline import command
from tests.support.processes import run


def a_save_and_its_retention(world):
    trainer = world.trainer(Keep(last=1), saves=1)
    return trainer, trainer.save


def a_new_base_and_the_end_of_the_old(world):
    world.is_incremental = True
    trainer = world.trainer(Keep(last=2), saves=5)
    assert world.check() == [1, 4, 5]
    return trainer, trainer.save


def a_rollback(world):
    trainer = world.trainer(saves=2)
    return trainer, functools.partial(trainer.restore, 1)


def a_pruning(world):
    trainer = world.trainer(saves=2)
    world.disturb(trainer, trainer.save, 4, "kill")
    return (pruner := Pruner(world)), functools.partial(pruner.prune, Keep(last=1))


def a_start(world):
    world.trainer(saves=1)
    return (trainer := Trainer(world)), trainer.start


@contextmanager
def in_memory():
    with World(f"memory://{uuid.uuid4().hex}") as world:
        yield world
    fsspec.filesystem("memory").rm(world.url, recursive=True)  # each listing goes over all that it holds


@pytest.mark.slow
@pytest.mark.sweep("a_save_and_its_retention-kill")
@pytest.mark.parametrize("how", ["fail", "kill"])
@pytest.mark.parametrize(
    "scene", [a_save_and_its_retention, a_new_base_and_the_end_of_the_old, a_rollback, a_pruning, a_start]
)
def test_a_crash_before_or_after_any_operation_loses_nothing(scene, how):
    for point in itertools.count():
        with in_memory() as world:
            process, action = scene(world)
            if not world.disturb(process, action, point, how):
                break
            if how == "fail" and getattr(process, "may_save", False):
                world.check()
                process.save()
            world.check_it_goes_on()
    assert point > 20


@pytest.mark.slow
@pytest.mark.sweep("rival")
@pytest.mark.parametrize("other", ["pruning", "rival", "rival that rolls back"])
def test_another_process_may_come_between_any_two_operations_of_a_save(other):
    for point in itertools.count(step=2):
        with in_memory() as world:
            trainer, pruner, rival = world.trainer(Keep(last=2), saves=2), Pruner(world), Trainer(world)

            def take_over(rival=rival):
                rival.job.open()
                rival.restore(1 if other == "rival that rolls back" else None)

            second = (
                (pruner, functools.partial(pruner.prune, Keep(last=1))) if other == "pruning" else (rival, take_over)
            )
            if not world.interleave(trainer, trainer.save, point, *second, None):
                break
            world.check_it_goes_on()
    assert point > 20


def test_a_save_that_a_replaced_job_commits_late_still_has_its_base():
    late = 0
    for point in itertools.count(step=2):
        with in_memory() as world:
            world.is_incremental = True
            trainer, rival = world.trainer(saves=1), Trainer(world, Keep(last=1), incremental=False)
            if not world.interleave(trainer, trainer.save, point, rival, lambda r=rival: (r.start(), r.save()), None):
                break
            late += world.check() == [1, 2, 3]
    assert late


def test_a_commit_that_is_not_acknowledged_stays_once_a_pruning_has_relied_on_it():
    for point in itertools.count():
        with in_memory() as world:
            trainer, pruner = world.trainer(saves=1), Pruner(world)

            def prune_and_fail(pruner=pruner, trainer=trainer):
                pruner.prune(Keep(last=1), abandoned_s=1200)
                trainer.points.fail()

            trainer.points.prune_and_fail = prune_and_fail
            if not world.disturb(trainer, trainer.save, point, "prune_and_fail"):
                break
            assert world.check()
    assert point > 20


@pytest.mark.parametrize("point", range(3))
def test_a_writer_whose_claim_a_successor_deletes_says_that_it_was_taken_over(point):
    with in_memory() as world:
        location = CountingLocation.of(world.url)
        writer = Writer.take_over(Run(location.open()))
        location.points.at(point, lambda: world.trainer(Keep(last=1), saves=1))
        with pytest.raises(CheckpointError, match="has taken over"):
            writer.check()
        assert writer.run.claimed_epochs() == [2]


def prune_within_the_write_of(name, folder, monkeypatch, take_over=False):
    """When the file has been written under its temporary name."""
    replace, stored = os.replace, Run(Location.of(folder).open())

    def prune_and_replace(staged, path):
        if Path(path).name == name:
            if take_over:
                Writer.take_over(stored)
            prune(stored, Keep(), abandoned_s=0)
        replace(staged, path)

    monkeypatch.setattr(os, "replace", prune_and_replace)


@pytest.mark.parametrize("name", [data_name(0, 0), part_name(1), INDEX])
@pytest.mark.parametrize(("take_over", "cause"), [(False, "pruned as abandoned"), (True, "has taken over")])
def test_a_save_that_is_pruned_within_a_write_fails_and_says_why(tmp_path, monkeypatch, name, take_over, cause):
    with Job(Location.of(tmp_path)) as job:
        job.open().save(1)
        prune_within_the_write_of(name, tmp_path, monkeypatch, take_over)
        with pytest.raises(CheckpointError, match=cause):
            job.save(2)
    assert [info.step for info in list_checkpoints(tmp_path)] == [1]
    check_loaded(load(tmp_path), 1)


def test_a_write_that_loses_its_file_to_no_pruning_keeps_its_own_error(tmp_path, monkeypatch):
    with Job(Location.of(tmp_path)) as job:
        job.open()
        replace = os.replace
        monkeypatch.setattr(os, "replace", lambda staged, path: replace(f"{staged}-lost", path))
        with pytest.raises(CheckpointError, match=r"cannot write .*\.data: No such file"):
            job.save(1)
    assert list_checkpoints(tmp_path) == []


def test_an_import_that_is_pruned_within_a_write_fails_and_says_why(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(3)}, tmp_path / "model.pt")
    prune_within_the_write_of(data_name(0, 0), tmp_path / "run", monkeypatch)
    assert "pruned as abandoned" in command("import", tmp_path / "run", tmp_path / "model.pt", status=1)
    assert list_checkpoints(tmp_path / "run") == []


def test_a_rank_that_sees_another_disk_fails_the_start_or_the_commit(tmp_path):
    elsewhere = Location.of(tmp_path / "other disk")
    for is_open in (False, True):
        with Job(Location.of(tmp_path / "run")) as job, pytest.raises(CheckpointError, match=r"rank 1 .* another disk"):
            if is_open:
                job.open()
                job.keepers[1]._target.run = Run(elsewhere.open())
            else:
                job.keepers[1]._settings = dataclasses.replace(job.keepers[1]._settings, location=elsewhere)
            job.save(1) if is_open else job.open()
    assert list_checkpoints(tmp_path / "run") == []


@pytest.mark.sweep("folder-0", "folder-1", "folder-2", "s3-1")
@pytest.mark.parametrize("seed", range(4))
def test_seeded_schedules(url, seed):
    run_schedule(seed, url)


CALLS = ("fsync", "link", "replace", "unlink")


def two_saves(folder, acknowledge=lambda step: None):
    with Job(Location.of(folder), Keep(last=1)) as job:
        job.open()
        for step in (1, 2):
            acknowledge(job.save(step).step)


def kill_at_each_system_call(folder):
    """In a process whose only other threads are the witness's, which sleep, so that it can fork."""
    two_saves(f"{folder}/first")  # which makes the imports, once for all forks
    assert {thread.name for thread in threading.enumerate()} == {"MainThread", "ckpt-witness", "ckpt-errands"}
    acknowledged = {}
    for point in itertools.count():
        url, (heard, told) = f"{folder}/{point}", os.pipe()
        if not (pid := os.fork()):
            left = itertools.count(point, -1)

            def dying(real, *args, left=left):
                if not next(left):
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*args)

            for name in CALLS:
                setattr(os, name, functools.partial(dying, getattr(os, name)))
            two_saves(url, lambda step, told=told: os.write(told, bytes([step])))
            os._exit(0)
        os.close(told)
        if (status := os.waitpid(pid, 0)[1]) == 0:
            break
        assert os.WTERMSIG(status) == signal.SIGKILL
        acknowledged[url] = max(os.read(heard, 9), default=0)
        os.close(heard)
    for url, step in acknowledged.items():  # only now, since a job starts threads
        with Job(Location.of(url)) as job:
            assert (job.open().restore() or 0) >= step
            job.save(3)
        check_loaded(load(url), 3)
    print(len(acknowledged))


@pytest.mark.slow
def test_sigkill_at_any_system_call_of_a_local_store_loses_nothing(tmp_path):
    code = f"import {__name__} as m; m.kill_at_each_system_call({str(tmp_path)!r})"
    assert int(run(sys.executable, "-c", code).stdout) > 60


def test_the_order_of_fsyncs_survives_a_loss_of_power(tmp_path, monkeypatch):
    """Content is durable once its file is synced, and a name or its removal once its folder is."""
    root, synced, unsynced, checked = tmp_path.resolve() / "run", set(), set(), []
    real = {name: getattr(os, name) for name in (*CALLS, "mkdir")}

    def fsync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        covered = {name for name in unsynced.copy() if name.parent == path}
        real["fsync"](descriptor)
        synced.add(path)
        unsynced.difference_update(covered)

    def name(how, source, target):
        source, target = Path(source), Path(target)
        assert source in synced
        if target.name == "manifest":
            assert not [name for name in unsynced if name.parent == target.parent or name in target.parents]
            checked.append("commit")
        real[how](source, target)
        unsynced.add(target)

    def unlink(path):
        path = Path(path)
        if path.name == "manifest":
            assert not [name for name in unsynced if name.name == "manifest"]
            unsynced.add(path)
        elif path.suffix in (".data", ".part") or path.name == "index":
            assert path.with_name("manifest") not in unsynced and not path.with_name("manifest").exists()
            checked.append("delete")
        real["unlink"](path)

    def mkdir(path):
        real["mkdir"](path)
        unsynced.add(Path(path))

    def acknowledge(_):
        assert not unsynced

    links = {how: functools.partial(name, how) for how in ("link", "replace")}
    with monkeypatch.context() as patch:
        for call, function in {"fsync": fsync, "unlink": unlink, "mkdir": mkdir, **links}.items():
            patch.setattr(os, call, function)
        two_saves(root, acknowledge)
    assert checked.count("commit") == 2 and checked.count("delete") == 6
