"""A dataset shard in the state of real ranks: checkpoints, snapshots, rollbacks and other numbers of ranks."""

import shutil
from concurrent.futures import Future

import pytest
import torch

from ckpt_service import CheckpointError, PerRank, Rollback, Schedule
from ckpt_service.actors.data.shard import DatasetShard
from ckpt_service.protocol.messages.job import Caller
from tests.support.cluster.shards import GENERATIONS, ROWS, Counting, dealt, shuffled
from tests.support.local import Checkpointer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_save_is_deferred")]

STEPS = 11  # of an epoch on two ranks


@pytest.fixture(scope="module")
def desk(cluster):
    with dealt(shuffled()) as desk:
        yield desk


@pytest.fixture
def jobs(cpu_ranks, desk):
    """`jobs(n, function)` calls `function(job)` on n ranks, each with a new shard."""

    def run(size, function):
        generation = next(GENERATIONS)

        def on_rank(rank):
            return function(Counting(DatasetShard(desk, Caller(generation, rank.number, size), Future())))

        return cpu_ranks(size, on_rank)[0]

    return run


def outcome(job):
    return set(job.times.tolist()), job.state["epochs_ended"]


def test_any_checkpoint_resumes_by_itself_on_any_number_of_ranks(jobs, tmp_path):
    def train(job):
        with Checkpointer(tmp_path / "run", job.state) as ckpt:
            paths = {}

            def save(step):
                if step in (4, STEPS, STEPS + 3):
                    paths[step] = ckpt.save(step).wait().path
                return step

            assert job.train(ckpt, 0, 2, save) == 2 * STEPS
        return paths

    def resume(job):
        with Checkpointer(tmp_path / "other", job.state, read_only=True) as ckpt:
            restored = ckpt.restore(tmp_path / str(step))
            epoch = job.shard.epoch
            job.train(ckpt, restored.step, 2)
        return [note for note in restored.notes if "random states" not in note], epoch, outcome(job)

    for step, path in jobs(2, train).items():
        shutil.move(path, tmp_path / str(step))
    shutil.rmtree(tmp_path / "run")
    for step, size, epoch in [(4, 3, 0), (STEPS, 2, 0), (STEPS + 3, 1, 1)]:  # noqa: B007
        assert jobs(size, resume) == ([], epoch, ({2}, 2))


def test_a_running_loop_goes_on_from_a_snapshot_and_from_an_earlier_epoch(jobs, tmp_path):
    def train(job):
        requests = {5: {}, STEPS + 3: {"step": 7}}
        tiers = []
        schedule = Schedule(every_steps=7, memory_every_steps=3)
        with Checkpointer(tmp_path, job.state, schedule=schedule) as ckpt:

            def go_back(step):
                if step not in requests:
                    return step
                restored = ckpt.restore(**requests.pop(step))
                tiers.append((restored.step, restored.tier, job.shard.epoch))
                return restored.step

            return job.train(ckpt, 0, 2, go_back), tiers, outcome(job)

    assert jobs(2, train) == (2 * STEPS, [(3, "memory", 0), (7, "storage", 0)], ({2}, 2))


@pytest.mark.parametrize("skip_data", [[], ["data"]], ids=["again", "skipped"])
def test_a_rollback_inside_step_takes_the_rows_back_unless_they_are_skipped(jobs, tmp_path, skip_data):
    def train(job):
        job.state["model"] = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(job.state["model"].weight)
        torch.nn.init.zeros_(job.state["model"].bias)
        given = torch.zeros(ROWS, dtype=torch.int64)
        taken_back = None
        options = {"schedule": Schedule(every_steps=2), "rollback": Rollback(skip_data=skip_data)}
        with Checkpointer(tmp_path, job.state, **options) as ckpt:
            step = ckpt.restore().step
            while taken_back is None:
                for batch in job.shard.iter_torch_batches(batch_size=5, prefetch_batches=2):
                    given += job.train_on(batch)
                    if step == 2 and taken_back is None:
                        job.state["model"].weight.data.fill_(torch.nan)
                    before = job.times.clone()
                    ended = step + 1
                    step = ckpt.step(ended)
                    if step != ended:
                        taken_back = before - job.times
        return job.shard.epoch, given, job.times, taken_back

    epochs, given, times, taken_back = jobs(2, train)
    assert taken_back.sum() >= 20
    assert given.equal(times + taken_back)
    assert set((given if skip_data else times).tolist()) == {epochs}


def test_skipped_rows_stay_skipped_for_the_next_job_on_fewer_ranks(jobs, tmp_path):
    def skip(job):
        with Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=3)) as ckpt:
            for step, batch in enumerate(job.shard.iter_torch_batches(batch_size=5), 1):
                job.train_on(batch)
                ckpt.step(step)
                if step == 5:
                    before = job.times.clone()
                    assert ckpt.restore(step=3, skip_data=["data"]).step == 3
                    return before - job.times

    def resume(job):
        with Checkpointer(tmp_path, job.state) as ckpt:
            job.train(ckpt, ckpt.restore().step, 1)
        return job.times

    skipped = jobs(2, skip)
    assert skipped.sum() == 20
    assert jobs(1, resume).equal(1 - skipped)


def test_a_place_that_is_not_this_shards_is_refused_before_anything_is_written(desk, tmp_path):
    def shard(id_column):
        return DatasetShard(desk._replace(id_column=id_column), Caller(0, 0, 1), Future())

    for saved, message in [(shard("name"), "the id column 'name', not 'id'"), (PerRank(3), "not saved from a dataset")]:
        state = {"data": saved, "count": 1}
        with Checkpointer(tmp_path / message[:3], state) as ckpt:
            ckpt.save(1).wait()
            state |= {"data": shard("id"), "count": 2}
            with pytest.raises(CheckpointError, match=message):
                ckpt.restore()
        assert state["count"] == 2
