"""Incremental checkpoints: what they store, when a new base is taken, and that nothing takes a base away."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from ckpt_service import CheckpointError, Keep, Schedule, Staging, list_checkpoints, load
from ckpt_service.memory.arena import Arena
from ckpt_service.rank.connections.keeper_link import KeeperSink
from ckpt_service.storage.stores import Location
from tests.faults.job import Job, check_loaded, state_at
from tests.support import zoo
from tests.support.local import Checkpointer, connect
from tests.support.offline import command
from tests.support.spec_reader import read_tensors
from tests.support.stores.gated import Gate
from tests.support.waiting import until

FROZEN_BYTES, ADAPTER_BYTES = 3 * 400_000, 4000


def adapted(device="cpu"):
    """Nothing says which tensors stay as they are, and the adapters lie between them."""
    torch.manual_seed(0)
    sizes = [100_000, 500, 100_000, 500, 100_000]
    model = torch.nn.ParameterList(torch.rand(size, device=device) for size in sizes)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}


def train(state, *numbers):
    for number in numbers or (1, 3):
        state["model"][number].data.add_(1)
    return zoo.whole(state["model"])


def save(ckpt, state, step, *numbers):
    truth, info = train(state, *numbers), ckpt.save(step).wait()
    zoo.assert_same(load(info.path)["model"], truth)
    return info


def steps(url):
    return [info.step for info in list_checkpoints(url)]


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the objects that reach host memory."""
    sizes, take = [], KeeperSink.take

    def counting(self, numbers):
        buffers = take(self, numbers)
        sizes.extend(self._sizes[number] for number in numbers[: len(buffers)])
        return buffers

    monkeypatch.setattr(KeeperSink, "take", counting)
    return sizes


def test_what_equals_the_base_is_neither_copied_nor_stored(tmp_path, device, copied):
    state = adapted(device)
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        base, second = save(ckpt, state, 1), save(ckpt, state, 2)
        state["model"][2].data[-1] += 1
        third = save(ckpt, state, 3)
    assert (base.nbytes, base.base, base.base_bytes) == (FROZEN_BYTES + ADAPTER_BYTES, None, 0)
    assert (second.nbytes, second.base, second.base_bytes) == (ADAPTER_BYTES, base.path, FROZEN_BYTES)
    assert (third.nbytes, third.base) == (400_000 + ADAPTER_BYTES, base.path)
    assert copied == [info.nbytes for info in (base, second, third)]
    assert sum(file.stat().st_size for file in Path(second.path).glob("*.data")) == ADAPTER_BYTES
    assert list_checkpoints(tmp_path) == [base, second, third]
    assert f"4.0 kB 1.2 MB of {Path(base.path).name}" in " ".join(command("ls", tmp_path).split())
    assert f"needs 1.2 MB of {base.path}" in command("show", second.path)
    found = read_tensors(Path(third.path))
    assert [found["model", str(at)].tobytes() for at in range(5)] == [
        parameter.detach().cpu().numpy().tobytes() for parameter in state["model"]
    ]


def test_an_explicit_save_waits_for_untrained_tensors_only_if_they_have_changed(tmp_path, device):
    state = {name: torch.rand(3_000_000, device=device) for name in ("frozen", "more", "ema")}
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        base = ckpt.save(1).wait()
        optimizer.step()  # on a GPU, nothing is copied late in a loop that shows no steps
        with ckpt._rank.session.keeper.undisturbed():  # which holds the save's own thread up
            pending = ckpt.save(2)
        assert pending.wait().base == base.path
        optimizer.step()
        truth, pending = state["ema"].add_(1).clone(), ckpt.save(3)
        state["ema"].zero_()
        assert torch.equal(load(pending.wait().path)["ema"], truth.cpu())


def test_a_new_base_is_taken_when_most_has_changed_and_keep_then_lets_the_old_one_go(url):
    state = adapted()
    with Checkpointer(url, state, incremental=True, keep=Keep(last=1)) as ckpt:
        for step in (1, 2, 3):
            save(ckpt, state, step)
        until(lambda: steps(url) == [1, 3])
        base = save(ckpt, state, 4, 0, 2)
        until(lambda: steps(url) == [4])
        assert (base.base, save(ckpt, state, 5).base) == (None, base.path)
    assert steps(url) == [4, 5]


def test_prune_keeps_the_bases_of_all_that_it_keeps(tmp_path):
    state = adapted()
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        for step in range(1, 10):
            train(state, *((0, 2, 4) if step % 3 == 1 else ()))
            ckpt.save(step, metrics={"loss": abs(step - 5)}).wait()
    command("prune", tmp_path, "--keep-last", 1, "--keep-best", 1, "--metric", "loss")
    assert steps(tmp_path) == [4, 5, 7, 9]
    command("verify", tmp_path)


def test_saves_name_a_base_that_is_still_uploading_and_fail_with_it(tmp_path):
    gate, state = Gate(tmp_path), adapted()
    with Checkpointer(gate.url, state, incremental=True, storage_options=gate.options) as ckpt:
        gate.hold()
        base, second = ckpt.save(1), ckpt.save(2)  # the second has no data of its own to be held up with
        ckpt.fence()
        with pytest.raises(CheckpointError, match="not committed after"):
            second.wait(0.2)
        gate.fail()
        (tmp_path / "hold").unlink()
        for pending, cause in ((base, "the gate is shut"), (second, "its base was not committed.* the gate is shut")):
            with pytest.raises(CheckpointError, match=cause):
                pending.wait()
        gate.open()
        with gate.holding():
            base, truth, second = ckpt.save(3), (ckpt.fence(), train(state))[1], ckpt.save(4)
            ckpt.fence()
        assert second.wait().base == base.wait().path
    zoo.assert_same(load(gate.url)["model"], truth)


def test_a_whole_save_does_not_overtake_one_that_will_name_the_old_base(tmp_path):
    gate, state = Gate(tmp_path), adapted()
    with Checkpointer(gate.url, state, incremental=True, storage_options=gate.options) as ckpt:
        base = save(ckpt, state, 1)
        gate.hold()
        truth, slow = train(state), ckpt.save(2)
        until(gate.is_holding)
        ckpt.fence()
        state.clear()
        state["no tensors"] = 3
        whole = ckpt.save(3)
        until(lambda: len(list(tmp_path.glob("run/checkpoints/*-step-3/*.part"))) == 1)
        with pytest.raises(CheckpointError, match="not committed after"):
            whole.wait(0.2)
        command("prune", gate.url, "--keep-last", 1)
        gate.open()
        assert (slow.wait().base, whole.wait().base) == (base.path, None)
    zoo.assert_same(load(gate.url, step=2)["model"], truth)


@pytest.mark.parametrize("restored", [1, 2])
def test_a_job_goes_on_with_a_base_once_it_has_read_all_of_it(tmp_path, restored):
    state = adapted()
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        base, _ = save(ckpt, state, 1), save(ckpt, state, 2)
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        ckpt.restore(step=restored)
        assert save(ckpt, state, 3).base == base.path
        ckpt.restore(only=["model"])
        assert save(ckpt, state, 4).base is None


def test_a_base_that_is_damaged_where_the_restore_did_not_look_is_not_used_again(tmp_path):
    state = adapted()
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        base, _ = save(ckpt, state, 1), save(ckpt, state, 2, 0)
    (file,) = Path(base.path).glob("*.data")
    file.write_bytes(bytes(8) + file.read_bytes()[8:])
    with Checkpointer(tmp_path, state, incremental=True) as ckpt:
        restored = ckpt.restore()
        assert restored.step == 2 and str(file) in restored.notes[0]
        assert save(ckpt, state, 3).base is None


def test_a_missing_or_damaged_base_is_named(tmp_path):
    state = adapted()
    with Checkpointer(tmp_path / "run", state, incremental=True) as ckpt:
        base, second = save(ckpt, state, 1), save(ckpt, state, 2)
        moved = shutil.copytree(second.path, tmp_path / "moved")
        with pytest.raises(
            CheckpointError, match=rf"needs its base {tmp_path}/{Path(base.path).name}.* `ckpt-service copy`"
        ):
            load(moved)
        (file,) = Path(base.path).glob("*.data")
        file.write_bytes(file.read_bytes()[:-1] + b"\xff")
        assert f"its base {base.path} is not sound" in command("verify", second.path, status=1)
        assert str(file) in command("copy", second.path, tmp_path / "copy", status=1)
        assert not (tmp_path / "copy").exists()
        with pytest.raises(CheckpointError, match=f"{file} is damaged"):
            load(second.path)
        shutil.rmtree(base.path)
        assert f"needs its base {base.path}" in command("verify", second.path, status=1)
        with pytest.raises(CheckpointError, match=f"its base is not sound.*{base.path}"):
            save(ckpt, state, 3)
        assert save(ckpt, state, 4).base is None


def test_a_copy_stands_alone_on_any_store(tmp_path, url):
    state, run = adapted(), tmp_path / "source"
    with Checkpointer(run, state, incremental=True) as ckpt:
        save(ckpt, state, 1), save(ckpt, state, 2)
    info = json.loads(command("copy", run, url, "--json"))
    assert (info["step"], info["base"], info["nbytes"]) == (2, None, FROZEN_BYTES + ADAPTER_BYTES)
    assert json.loads(command("copy", run, url, "--json")) == info
    assert "is not empty" in command("copy", run, url, "--step", 1, status=1)
    assert "keeps its name" in command("copy", run, tmp_path / "checkpoints/000001-000009-step-2", status=1)
    shutil.rmtree(run)
    command("verify", url)
    zoo.assert_same(load(url)["model"], zoo.whole(state["model"]))


@pytest.mark.parametrize(("changed", "hints"), [((1, 3), 1), ((0, 2), 0)])
def test_without_the_option_folders_stand_alone_and_a_mostly_unchanged_state_gets_one_hint(
    tmp_path, caplog, changed, hints
):
    state = adapted()
    with Checkpointer(tmp_path, state) as ckpt:
        for step in (1, 2, 3):
            assert save(ckpt, state, step, *changed).base is None
        ckpt.save(3).wait()
    assert sum("incremental=True" in message for message in caplog.messages) == hints


@pytest.mark.parametrize("incremental", [False, True])
def test_snapshots_skip_what_has_not_changed(tmp_path, device, copied, incremental):
    state, schedule = adapted(device), Schedule(every_steps=3, memory_every_steps=1)
    with Checkpointer(
        tmp_path, state, schedule=schedule, staging=Staging(host_bytes=16 << 20), incremental=incremental
    ) as ckpt:
        found = []
        for step in range(1, 9):
            truth = train(state)
            ckpt.step(step)
            ckpt._rank.saver.settle()
            until(lambda step=step: connect(tmp_path).status().snapshot_step == step)
            found.append(sum(copied) - sum(found))
        train(state, 0, 1)
        assert ckpt.restore().tier == "memory"
        zoo.assert_same(zoo.whole(state["model"]), truth)
    whole, little = FROZEN_BYTES + ADAPTER_BYTES, ADAPTER_BYTES
    # The second is the first to know what stays, and moves it. Storage gets fresh copies of all that it stores.
    assert found[2:] == [whole, little, little, little if incremental else whole, little, little]
    command("verify", tmp_path)


def test_a_replica_is_sent_only_what_has_changed_and_is_whole(tmp_path, monkeypatch):
    sent, write = [], Arena.write
    monkeypatch.setattr(Arena, "write", lambda arena, at, data: (sent.append(len(data)), write(arena, at, data)))
    options = {"schedule": Schedule(memory_every_steps=1), "staging": Staging(host_bytes=16 << 20)}
    with Job(Location.of(tmp_path), incremental=True, **options) as job:
        for session in job._sessions:
            session.node = f"node {session.rank}"
        job.open()
        for step in (5, 6, 7, 8):
            sent.clear()
            info = job.save(step, "local")
            until(job._coordinator.service._saves.snapshots.taking.settled.is_set)
        assert sum(sent) == info.nbytes < info.base_bytes
        for rank, keeper in enumerate(job.keepers):
            shards = keeper._cache._shards
            for key in [key for key in shards if key[1] == rank]:
                keeper._buffers.release(shards.pop(key).buffers.values())
            job._states[rank].update(state_at(0, rank))
        assert job._on_both(lambda rank: job._ranks[rank].restore(None, None, None, True)).tier == "memory"
        for state in job._states:
            check_loaded(state | {"own": [other["own"].value for other in job._states]}, 8)
        list(job._threads.map(lambda rank: rank.close(False), job._ranks.values()))  # or the keepers would linger


def test_the_option_must_be_true_or_false(tmp_path):
    with pytest.raises(CheckpointError, match="incremental must be True or False"):
        Checkpointer(tmp_path, {"step": 1}, incremental="no")
