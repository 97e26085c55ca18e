"""A run over time: its lineage, damage, rival writers and bad input."""

import shutil
from pathlib import Path

import pytest
import torch

from ckpt_service import CheckpointError, Keep, Schedule, Source, Staging, list_checkpoints, load
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.stores import s3


def state_at(step):
    return {"weights": torch.full((5,), float(step)), "step": step}


def save_steps(ckpt, state, *steps):
    paths = []
    for step in steps:
        state.update(state_at(step))
        paths.append(Path(ckpt.save(step).wait().path))
    return paths


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_a_rollback_outlives_the_job_and_latest_follows_it(url):
    state = state_at(0)
    with Checkpointer(url, state) as ckpt:
        fresh = ckpt.restore()
        assert (fresh.step, fresh.source, fresh.tier, fresh.notes) == (0, None, None, [])
        save_steps(ckpt, state, 10, 20, 30)
        assert (ckpt.restore(step=20).tier, state["step"]) == ("storage", 20)
        with pytest.raises(CheckpointError, match="no checkpoint of step 25; it has 30, 20, 10"):
            ckpt.restore(step=25)
    assert load(url)["step"] == 20
    with Checkpointer(url, state := state_at(0)) as ckpt:
        with pytest.raises(CheckpointError, match=r"already has checkpoints.* restore\(\) first"):
            ckpt.save(1)
        assert (ckpt.restore().step, state["weights"].tolist()) == (20, [20.0] * 5)
        save_steps(ckpt, state, 21)
    assert [info.step for info in list_checkpoints(url)] == [10, 20, 30, 21]
    assert (load(url)["step"], load(url, step=30)["step"]) == (21, 30)


def test_all_ranks_fall_back_past_damage_to_any_object(cpu_ranks, tmp_path):
    def scenario(rank):
        state = state_at(0)
        with Checkpointer(tmp_path, state, init_from="unused") as ckpt:
            (first,) = save_steps(ckpt, state, 1)
            for name in ("manifest", "index", "rank-00001.part", "rank-00000-00000.data"):
                (path,) = save_steps(ckpt, state, 2)
                if rank.number == 0:
                    flip(path / name)
                with pytest.raises(CheckpointError, match=f"{name} is damaged"):
                    ckpt.restore(path)
                restored = ckpt.restore()
                assert (restored.step, state["step"], state["weights"].tolist()) == (1, 1, [1.0] * 5)
                assert "fell back" in restored.notes[0] and name in restored.notes[0]
            (path,) = save_steps(ckpt, state, 3)
            if rank.number == 0:
                (path / "index").unlink()
                flip(first / "index")
            with pytest.raises(CheckpointError, match="all 2 checkpoints are damaged"):
                ckpt.restore()

    cpu_ranks(2, scenario)


def test_a_newer_job_takes_over_and_a_reader_does_not(url):
    old_state, new_state = state_at(0), state_at(0)
    with Checkpointer(url, old_state) as old:
        save_steps(old, old_state, 1)
        with Checkpointer(url, new_state, read_only=True) as reader:
            assert reader.restore().step == new_state["step"] == 1
            save_steps(old, old_state, 2)
            assert reader.restore(step=1).step == 1
            with pytest.raises(CheckpointError, match="read_only"):
                reader.save(5)
        with Checkpointer(url, new_state) as new:
            assert new.restore().step == 2
            with pytest.raises(CheckpointError, match="another job has taken over"):
                save_steps(old, old_state, 9)
            save_steps(new, new_state, 3)
    assert [info.step for info in list_checkpoints(url)] == [1, 2, 3]


@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_scheduled_job_that_was_taken_over_stops_with_an_error_and_removes_nothing(tmp_path):
    state = state_at(0)
    with Checkpointer(tmp_path, state, schedule=Schedule(every_steps=1), keep=Keep(last=1)) as old:
        save_steps(old, state, 1)
        with Checkpointer(tmp_path, new_state := state_at(0)) as new:
            save_steps(new, new_state, new.restore().step + 1)
        with pytest.raises(CheckpointError, match="another job has taken over"):
            for step in range(2, 1000):
                old.step(step)
    assert [(info.step, load(info.path)["step"]) for info in list_checkpoints(tmp_path)] == [(1, 1), (2, 2)]
    assert command("verify", tmp_path).count("ok ") == 2


def test_init_from_serves_until_the_run_has_a_checkpoint_and_a_checkpoint_can_be_moved(tmp_path):
    state = state_at(0)
    with Checkpointer(tmp_path / "first", state) as ckpt:
        moved = shutil.move(save_steps(ckpt, state, 7)[0], tmp_path / "moved [1]")
    with Checkpointer(tmp_path / "second", state := state_at(0), init_from=Source(moved, start_step=0)) as ckpt:
        assert (ckpt.restore().step, state["step"]) == (0, 7)
        save_steps(ckpt, state, 1)
        assert (ckpt.restore().step, state["step"]) == (1, 1)
        assert ckpt.restore(moved).step == 7
        with pytest.raises(CheckpointError, match="there is no checkpoint at"):
            ckpt.restore(tmp_path / "typo")
    assert load(tmp_path / "second")["step"] == 7
    with pytest.raises(CheckpointError, match="is one checkpoint, not a run"):
        Checkpointer(moved, state)


def test_a_run_that_is_deleted_under_a_job_fails_its_saves(tmp_path):
    with Checkpointer(tmp_path / "run", state := state_at(0)) as ckpt:
        save_steps(ckpt, state, 1)
        (tmp_path / "run").rename(tmp_path / "gone")  # in one step, since the job may be writing its record
        with pytest.raises(CheckpointError, match=r"sees another disk under that path .* or the run was deleted"):
            save_steps(ckpt, state, 2)
    assert list_checkpoints(tmp_path / "run") == []


def test_bad_storage_is_refused_when_the_checkpointer_is_built(cpu_ranks, s3_server, tmp_path):
    (tmp_path / "file").touch()
    cases = [
        ("s3://no-such-bucket/run", s3_server.options, "the bucket does not exist"),
        (tmp_path / "file" / "run", None, "cannot write .*Not a directory"),
        ("nonsense://run", None, "Protocol not known"),
    ]
    if s3_server.is_minio:
        cases.append((f"s3://{s3.BUCKET}/run", s3_server.options | {"secret": "wrong-secret"}, "secret key is wrong"))

    def scenario(rank):
        for url, options, message in cases:
            with pytest.raises(CheckpointError, match=message):
                Checkpointer(url, state_at(0), storage_options=options)
        with pytest.raises(CheckpointError, match="every rank must give the same url"):
            Checkpointer(tmp_path / str(rank.number), state_at(0))

    cpu_ranks(2, scenario)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Checkpointer("run", torch.nn.Linear(1, 1)), "the state must be a dict"),
        (lambda: Checkpointer("run", {1: 2}), "state keys must be strings"),
        (lambda: Checkpointer("run", {"a": 1}, schedule=100), "schedule must be a Schedule"),
        (lambda: Checkpointer("run", {"a": 1}, timeout_s=0), "timeout_s must be a positive number"),
        (lambda: Schedule(every_steps=0), "every_steps must be a whole number of at least 1"),
        (lambda: Schedule(kind="full"), "kind must be 'sharded' or 'local'"),
        (lambda: Staging(host_bytes=10), "host_bytes must be"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(CheckpointError, match=message):
        make()


def test_taking_one_key_from_another_run_keeps_the_lineage_and_the_schedule(tmp_path):
    torch.save({"teacher": {"weights": torch.ones(2)}, "step": 90_000}, tmp_path / "teacher.pt")
    state = state_at(0) | {"teacher": None}
    with Checkpointer(tmp_path / "run", state, schedule=Schedule(every_steps=10)) as ckpt:
        save_steps(ckpt, state, 5)
        ckpt.restore(tmp_path / "teacher.pt", only=["teacher"])
        assert load(tmp_path / "run")["step"] == 5
        for step in range(6, 12):
            ckpt.step(step)
    assert [info.step for info in list_checkpoints(tmp_path / "run")] == [5, 10]
    assert load(tmp_path / "run")["teacher"]["weights"].tolist() == [1, 1]
