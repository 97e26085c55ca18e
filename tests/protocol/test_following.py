"""A follower gets whole versions, reads no more than it must, and holds nothing up or for long."""

import threading
import time

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Keep, RunClient, Schedule, Staging, follow, list_checkpoints
from ckpt_service.following import follower, version as versions
from ckpt_service.storage.run.checkpoint import RankStream
from tests.support import local, zoo
from tests.support.waiting import until
from tests.support.zoo import assert_same

IN_MEMORY = Schedule(memory_every_steps=1)


def find_jobs_here():
    class Client(RunClient):
        def _locate(self):
            if found := self._newest(transport := local._transport()):
                return found[0], transport
            raise CheckpointError("there is no job")

    return Client


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(follower, "RunClient", find_jobs_here())
    monkeypatch.setattr(follower, "POLL_S", 0.02)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = [], RankStream.read_into
    monkeypatch.setattr(RankStream, "read_into", lambda *args: counts.append(len(args[2])) or read(*args))
    return counts


def model_at(step, device="cpu"):
    """Its first layer never changes."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 4)).to(device)
    set_step(model, step)
    return model


def set_step(model, step):
    for number, parameter in enumerate(model.parameters()):
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) + step * (number > 1))


class Job:
    def __init__(self, url, device="cpu", **options):
        self.model = model_at(0, device)
        self.ckpt = local.Checkpointer(url, {"model": self.model, "other": torch.zeros(10_000)}, **options)
        self.ckpt.restore()

    def to(self, step, durable=False):
        set_step(self.model, step)
        assert self.ckpt._rank.save(step, "sharded", {"loss": step}, durable).wait()
        return self


def check(version, step, tier):
    assert (version.step, version.tier, version.metrics) == (step, tier, {"loss": step})
    assert_same(dict(version.tensors()), model_at(step).state_dict())


def test_it_starts_first_skips_to_the_newest_and_goes_through_a_rollback_and_a_failure_to_the_end(url):
    found, seen = follow(url), []
    (first := threading.Thread(target=lambda: seen.append(next(found)))).start()
    with pytest.raises(ZeroDivisionError), (job := Job(url)).ckpt:
        job.to(1, durable=True)
        first.join()
        check(seen[0], 1, "storage")
        job.to(2, durable=True).to(3, durable=True)
        check(next(found), 3, "storage")
        job.ckpt.restore(step=2)
        check(next(found), 2, "storage")
        raise ZeroDivisionError
    with pytest.raises(CheckpointError, match="no new version for timeout_s"):
        list(follow(url, timeout_s=0.2))
    with (job := Job(url, schedule=IN_MEMORY)).ckpt:
        job.to(3).to(4)
        check(next(found), 4, "memory")
        job.ckpt.restore(step=1)
        check(next(found), 1, "storage")
        job.to(2, durable=True)
    check(next(found), 2, "storage")
    assert list(found) == [] and [version.step for version in follow(url)] == [2]


@pytest.mark.parametrize("tier", ["memory", "storage"])
def test_a_version_stays_whole_until_the_next_is_asked_for_or_its_lease_runs_out(tmp_path, tier):
    options, durable = {"schedule": IN_MEMORY} if tier == "memory" else {"keep": Keep(last=1)}, tier == "storage"
    with (job := Job(tmp_path, **options)).ckpt:
        job.to(1, durable)
        slow, stalled = follow(tmp_path), follow(tmp_path, lease_s=1)
        held, lapsing = next(slow), next(stalled)
        for step in range(2, 6):
            job.to(step, durable)
        check(held, 1, tier)
        check(next(slow), 5, tier)
        time.sleep(1.1)
        job.to(6, durable)
        until(lambda: 1 not in [info.step for info in list_checkpoints(tmp_path)])
        job.ckpt._rank.session.coordinator.call(follower.Coordinator.retain)
        for step in range(7, 10):
            job.to(step, durable)
        with pytest.raises(CheckpointError, match="version of step 1 cannot be read"):
            dict(lapsing.tensors())
        check(next(stalled), 9, tier)


def test_followers_give_way_when_training_needs_the_buffers(tmp_path):
    with (job := Job(tmp_path, schedule=IN_MEMORY, staging=Staging(host_bytes=256 << 10))).ckpt:
        followers = [follow(tmp_path) for _ in range(6)]
        for step, one in enumerate(followers, 1):
            job.to(step, durable=True)
            version = next(one)
            assert version.step == step
        assert job.to(7).ckpt._rank.saver.last.error is None


def test_a_version_in_memory_on_this_host_outlasts_its_job(tmp_path):
    with (job := Job(tmp_path, schedule=IN_MEMORY)).ckpt:
        job.to(1)
        version = next(found := follow(tmp_path))
    check(version, 1, "memory")
    assert list(found) == []


def test_only_what_is_asked_for_and_has_changed_is_read(tmp_path, bytes_read, device, monkeypatch):
    monkeypatch.setattr(versions, "BATCH_BYTES", 1000)
    module, small = model_at(9, device), (64 * 4 + 4) * 4
    with (job := Job(tmp_path, device)).ckpt:
        found = follow(tmp_path)
        for step, nbytes in ((1, (64 * 64 + 64) * 4 + small), (2, small), (3, small + 64 * 4)):
            job.to(step, durable=True)
            module[0].bias.data += step == 3  # behind torch's back
            bytes_read.clear()
            (version := next(found)).load_into(module)
            assert_same(module.state_dict(), job.model.state_dict())
            assert sum(bytes_read) == nbytes
            cast = dict(version.tensors(torch.bfloat16, device=device, changed=True))
            names = list(module.state_dict())[2 * (step > 1) :]
            assert_same(cast, {name: module.state_dict()[name].bfloat16() for name in names})


def test_a_load_that_fails_leaves_the_module_as_it_was(tmp_path):
    class Refusing(nn.Linear):
        def _load_from_state_dict(self, *_):
            raise ValueError("no")

    with (job := Job(tmp_path)).ckpt:
        job.to(1, durable=True)
    version = next(found := follow(tmp_path))
    (file,) = tmp_path.glob("checkpoints/*/*.data")
    sound, last = file.read_bytes(), model_at(1)[1].weight.detach().numpy().tobytes()
    modules = [nn.Sequential(nn.Linear(64, 64), kind(64, size)) for kind, size in ((nn.Linear, 5), (Refusing, 4))]
    for module, cause in zip([*modules, model_at(9)], ["another shape", "ValueError: no", "checksum"], strict=True):
        file.write_bytes(sound.replace(last, last[::-1]) if cause == "checksum" else sound)
        before = zoo.whole(module)
        with pytest.raises(CheckpointError, match=cause):
            version.load_into(module)
        assert_same(zoo.whole(module), before)
    found.close()
    assert [mark.suffix for mark in tmp_path.glob("marks/*")] == [".damaged-0"]


def test_bad_arguments_are_refused_at_once_and_a_missing_key_at_the_first_version(tmp_path):
    for options in ({"only": []}, {"lease_s": 1e4}, {"timeout_s": 0}, {"process_group": 1}):
        with pytest.raises(CheckpointError, match=next(iter(options))):
            follow(tmp_path, **options)
    with (job := Job(tmp_path)).ckpt:
        job.to(1, durable=True)
    with pytest.raises(CheckpointError, match="has no ema"):
        next(follow(tmp_path, only="ema"))
    with pytest.raises(CheckpointError, match="other is no model"):
        next(next(follow(tmp_path, only=["model", "other"])).tensors(key="other"))


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_the_ranks_of_a_sharded_module_load_one_version_or_none(ranks, tmp_path, layout):
    def scenario(rank):
        follower.RunClient = find_jobs_here()
        job, evaluated = zoo.build(rank, "fsdp2"), zoo.build(rank, layout, seed=7)
        with local.Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=2, memory_every_steps=1)) as ckpt:
            together, alone, held = follow(tmp_path, process_group=torch.distributed.group.WORLD), follow(tmp_path), {}
            for step in (1, 2):
                job.train(step)
                ckpt._rank.save(step, "sharded", None, False).wait()
                (version := next(together)).load_into(evaluated.model)
                assert (version.step, version.tier) == (step, "memory")
                assert_same(zoo.whole(evaluated.model), zoo.whole(job.model))
                held |= {"version": next(alone)} if step == rank.number + 1 else {}
                torch.distributed.barrier()
            with pytest.raises(CheckpointError, match="every rank must load the same"):
                held["version"].load_into(evaluated.model)
            assert_same(zoo.whole(evaluated.model), zoo.whole(job.model))
            alone.close()
        assert list(together) == []

    ranks(2, scenario)
