"""Going back by itself: when, how far, what is kept for that, and when a job gives up."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from ckpt_service import CheckpointError, Keep, Rollback, Schedule, list_checkpoints
from ckpt_service.protocol import settings
from ckpt_service.protocol.messages.restoring import Phase
from ckpt_service.rank.restoring.attempt import RestoreAttempt
from ckpt_service.storage.run import Run, heads
from ckpt_service.storage.run.record import read_records
from ckpt_service.storage.stores import Location
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.troubled import Troubled
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("no_save_is_deferred")

SKIP = Rollback(skip_data=["loader"])
WATCH = Rollback(skip_data=["loader"], metric="loss")
EVERY_10 = Schedule(every_steps=10)


def run(url, job, until_step, rollback, schedule=EVERY_10, until_jumps=math.inf, **options):
    def after_step(metrics):
        if schedule.memory_every_steps:
            # Such a job waits for no upload, and making up a deferred save may take the boundary of a rollback.
            ckpt._rank.saver.settle()
        return metrics

    with Checkpointer(url, job.state, schedule=schedule, rollback=rollback, **options) as ckpt:
        job.train(ckpt, ckpt.restore().step, until_step, until_jumps, after_step)
    return job


def batches(*spans):
    return [batch for first, last in spans for batch in range(first, last + 1)]


def incidents(url):
    return [
        (one.kind, one.step, one.cause) for job in read_records(Run(Location.of(url).open())) for one in job.incidents
    ]


def test_a_save_that_has_diverged_takes_the_job_back_and_its_batches_are_not_seen_again(tmp_path, device):
    job = run(tmp_path, Troubled(nans={45}, device=device), 70, SKIP, Schedule(every_steps=10, max_failures=1))
    assert job.jumps == [(52, 40)]
    assert job.batches == batches((1, 40), (53, 82))
    cause = "went back to step 40, since step 50 has diverged, with NaN or an infinity in model.weight"
    assert incidents(tmp_path) == [("rollback", 52, cause)]


def test_with_snapshots_it_goes_back_to_the_last_good_one(tmp_path):
    job = run(tmp_path, Troubled(nans={15}), 20, SKIP, Schedule(every_steps=10, memory_every_steps=1))
    assert job.jumps == [(17, 14)]
    assert job.batches == batches((1, 14), (18, 23))
    assert all(info.is_good for info in list_checkpoints(tmp_path))


def test_a_loop_that_makes_its_own_saves_goes_back_too(tmp_path):
    job, step = Troubled(nans={4}), 0
    with Checkpointer(tmp_path, job.state, schedule=Schedule(max_failures=1), rollback=SKIP) as ckpt:
        while step < 8:
            job.train_step()
            ckpt.save(step + 1).wait()
            step = ckpt.step(step + 1)
    assert job.batches == batches((1, 3), (6, 10))


def test_trouble_before_the_first_scheduled_save_goes_back_to_the_first_step(tmp_path):
    job = run(tmp_path, Troubled(nans={5}), 30, SKIP, keep=Keep(last=1))
    assert job.jumps == [(12, 1)]
    assert [info.step for info in list_checkpoints(tmp_path) if info.is_good] == [30]


def test_a_metric_that_is_nan_does_not_wait_for_the_next_save(tmp_path):
    job = run(tmp_path, Troubled(nans={45}), 200, WATCH, Schedule(every_steps=40), until_jumps=1)
    assert job.jumps == [(46 + WATCH.patience, 40)]


@pytest.mark.parametrize("keep", [None, Keep(last=1)])
@pytest.mark.parametrize("schedule", [Schedule(every_steps=2), Schedule(every_steps=2, memory_every_steps=1)])
def test_a_spike_goes_back_past_all_that_was_saved_since_its_cause(tmp_path, schedule, keep):
    job = run(tmp_path, Troubled(harms={41}, delay=2), 60, WATCH, schedule, keep=keep)
    ((left, back),) = job.jumps
    assert left == 44 + WATCH.patience and 28 <= back <= 38
    assert job.batches == batches((1, back), (left + 1, left + 60 - back))
    assert incidents(tmp_path)[0][2].endswith("since loss has spiked after step 42, from 1.984 to 5.002")
    if keep:
        assert len(list_checkpoints(tmp_path)) <= 4  # the latest, two for a rollback, and the end of the branch


def test_a_calm_run_with_noisy_batches_never_goes_back(tmp_path, caplog):
    job = run(tmp_path, Troubled(noisy={3, 30, 31, 32, 55, 70}), 80, WATCH)
    assert job.batches == batches((1, 80))
    assert incidents(tmp_path) == caplog.messages == []


def test_a_job_that_resumes_in_the_middle_of_a_rise_finds_the_spike(tmp_path):
    run(tmp_path, Troubled(harms={45}), 50, WATCH)
    job = run(tmp_path, Troubled(), 60, WATCH)
    assert job.jumps == [(46 + WATCH.patience, 40)]


def test_the_judge_needs_no_warm_up_after_a_rollback(tmp_path):
    job = run(tmp_path, Troubled(harms={45, 55}), 70, WATCH)
    assert [back for _, back in job.jumps] == [40, 30]
    assert not {45, 55} & set(job.batches)


def test_it_goes_further_back_each_time_and_then_tells_the_story_even_across_jobs(tmp_path):
    job = run(tmp_path, Troubled(nans={45}), 70, Rollback(), until_jumps=2)
    assert job.jumps == [(52, 40), (52, 30)]
    job = Troubled(nans={45})
    with pytest.raises(CheckpointError) as raised:
        run(tmp_path, job, 70, Rollback())
    assert job.jumps == [(52, 20)]
    first, *tries, data, remedy = str(raised.value).splitlines()
    assert "step 50 has diverged" in first and "max_tries=3" in first
    assert [line.split(",")[0] for line in tries] == [f"  try {n}: went back to step {50 - 10 * n}" for n in (1, 2, 3)]
    assert "skip_data" in data and f"ckpt-service restore {tmp_path} --step N" in remedy

    job = Troubled(nans={45})
    with pytest.raises(CheckpointError, match="max_tries=3"):
        run(tmp_path, job, 70, Rollback())
    assert job.jumps == []


def test_a_job_with_no_schedule_keeps_a_safety_save_for_each_try(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "SAFETY_S", 0.02)
    job, step, saved = Troubled(), 0, set()
    with Checkpointer(tmp_path, job.state, rollback=Rollback(max_tries=2)) as ckpt:
        while len(saved) < 4:
            step = job.train(ckpt, step, step + 1)
            saved |= {info.step for info in list_checkpoints(tmp_path)}
    assert len(list_checkpoints(tmp_path)) == 2


def test_saves_inside_a_spike_push_out_none_that_a_later_try_needs(tmp_path):
    job = run(
        tmp_path, Troubled(harms={64}), 200, Rollback(metric="loss"), Schedule(every_steps=5), 3, keep=Keep(last=3)
    )
    assert [back for _, back in job.jumps] == [55, 50, 45]


def test_a_rise_just_after_a_choice_by_hand_does_not_rule_that_checkpoint_out(tmp_path):
    run(tmp_path, Troubled(), 50, WATCH)
    command("restore", tmp_path, "--step", 40)
    assert [back for _, back in run(tmp_path, Troubled(harms={42}), 60, WATCH).jumps] == [40]


def test_a_rank_without_the_metric_does_not_go_by_the_baseline_that_it_has_restored(tmp_path):
    run(tmp_path, Troubled(noisy={30}), 30, WATCH)
    job = Troubled(nans={55})
    with Checkpointer(tmp_path, job.state, schedule=EVERY_10, rollback=WATCH) as ckpt:
        job.train(ckpt, ckpt.restore().step, 70, after_step=lambda _: None)
    assert job.jumps == [(62, 50)]


def test_a_first_step_that_diverges_leaves_no_way_back(tmp_path):
    with pytest.raises(CheckpointError, match=r"(?s)no good checkpoint from before that.*a new URL"):
        run(tmp_path, Troubled(nans={1}), 10, SKIP)


def test_data_that_is_too_large_to_record_is_refused_at_the_first_step_and_before_any_write(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "MAX_SKIPPED_BYTES", 10)
    with pytest.raises(CheckpointError, match="the values of skip_data take"):
        run(tmp_path, job := Troubled(), 10, SKIP)
    assert job.batches == [1]
    with Checkpointer(tmp_path, job.state) as ckpt:
        job.train(ckpt, ckpt.restore().step, 3)
        with pytest.raises(CheckpointError, match="the values of skip_data take"):
            ckpt.restore(skip_data="loader")
    assert job.batches == [1, 2, 3]


def _with_replicas_that_differ(rank, url):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, rank.number)
    with Checkpointer(url, {"model": model}, schedule=Schedule(every_steps=10**6), rollback=Rollback()) as ckpt:
        step, has_saved = 0, torch.zeros(1)
        while not has_saved:
            step = ckpt.step(step + 1)
            dist.all_reduce(has_saved := torch.tensor([len(list_checkpoints(url))]))
        torch.nn.init.zeros_(model.weight)
        ckpt.step(10**6)


def test_a_first_save_that_must_be_local_leaves_the_schedule_sharded(cpu_ranks, tmp_path):
    cpu_ranks(2, _with_replicas_that_differ, str(tmp_path))
    assert [info.kind for info in list_checkpoints(tmp_path)] == ["local", "sharded"]


def test_with_nothing_older_it_tries_the_same_checkpoint_again(tmp_path):
    job = run(tmp_path, Troubled(nans={45, 55}), 60, SKIP, keep=Keep(last=1))
    assert job.jumps == [(52, 40), (52, 40)]


def test_trouble_that_the_run_has_got_past_uses_up_no_try(tmp_path):
    job = run(tmp_path, Troubled(nans={15, 47, 79}), 80, Rollback(["loader"], max_tries=1))
    assert job.jumps == [(22, 10), (42, 30), (62, 50)]


def test_a_damaged_checkpoint_is_passed_over_and_is_in_the_record(tmp_path):
    job = Troubled(nans={25})
    with Checkpointer(tmp_path, job.state, schedule=EVERY_10, rollback=SKIP) as ckpt:
        job.train(ckpt, 0, 20)
        until(lambda: list_checkpoints(tmp_path)[-1].step == 20)
        (data,) = tmp_path.glob("checkpoints/*-step-20/*.data")
        data.write_bytes(bytes(byte ^ 1 for byte in data.read_bytes()))
        job.train(ckpt, 20, 40)
    assert job.batches == batches((1, 10), (33, 62))
    assert [(kind, step) for kind, step, _ in incidents(tmp_path)] == [("damage", 20), ("rollback", 32)]


@pytest.mark.parametrize("phase", Phase)
def test_if_the_coordinator_dies_in_a_rollback_it_is_made_again_by_this_job_or_the_next(tmp_path, monkeypatch, phase):
    def run_phase_or_die(attempt, present, work):
        if present is phase and doomed:
            doomed.pop().stop()
        return run_phase(attempt, present, work)

    job, run_phase = Troubled(nans={25}), RestoreAttempt._run_phase
    monkeypatch.setattr(RestoreAttempt, "_run_phase", run_phase_or_die)
    ending = pytest.raises(CheckpointError, match="the coordinator died") if phase is Phase.WRITE else nullcontext()
    with ending, Checkpointer(tmp_path, job.state, schedule=EVERY_10, rollback=SKIP) as ckpt:
        doomed = [ckpt._rank.session.coordinator.endpoint]
        job.train(ckpt, 0, 1000, until_jumps=1)
    assert not doomed and [back for _, back in job.jumps] == [20] * (phase is not Phase.WRITE)
    seen = run(tmp_path, Troubled(nans={25}), 40, SKIP).batches
    assert seen[20] > 30 and seen == batches((1, 20), (seen[20], seen[20] + 19))


def test_a_loop_that_ignores_the_step_or_ends_in_a_spike_fails(tmp_path):
    job = Troubled(nans={15})
    ignoring = pytest.raises(CheckpointError, match="from step 22 to step 10, but the loop has gone on to 23")
    with ignoring, Checkpointer(tmp_path / "a", job.state, schedule=EVERY_10, rollback=SKIP) as ckpt:
        for step in range(1, 30):
            ckpt.step(step, job.train_step())
    with pytest.raises(CheckpointError, match="ended before it could go back, though loss has spiked after step 25"):
        run(tmp_path / "b", Troubled(harms={25}), 25 + WATCH.patience, WATCH)


def test_a_metric_that_never_comes_is_warned_of(tmp_path, caplog):
    job = Troubled()
    with Checkpointer(tmp_path, job.state, rollback=Rollback(metric="los")) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, metrics=job.train_step()).wait()
    assert ["'los'" in text for text in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {"rollback": True}, "rollback must be a Rollback"),
        (lambda: {"rollback": Rollback(skip_data=[1])}, "skip_data must list state keys"),
        (lambda: {"rollback": Rollback(skip_data="loder")}, "skip_data lists loder, but the state has model"),
        (lambda: {"rollback": Rollback(skip_data="optimizer")}, "cannot list optimizer"),
        (lambda: {"rollback": Rollback(metric=torch.ones(1))}, "metric must be the name of one"),
        (lambda: {"rollback": Rollback(max_tries=0)}, "max_tries must be a whole number"),
        (lambda: {"rollback": Rollback(threshold=math.nan)}, "threshold must be a number"),
        (lambda: {"rollback": Rollback(), "read_only": True}, "takes no rollback"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, build, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(tmp_path, Troubled().state, **build())


def _on_ranks(rank, url, harmed_ranks, ranks_with_metric):
    job = Troubled(harms={25} if rank.number in harmed_ranks else (), device=rank.device)
    job.state["harmed_at"] = None
    state = {key: value for key, value in job.state.items() if key != "harmed_at"}

    def after_step(metrics):
        dist.all_reduce(torch.zeros(1, device=rank.device))
        state["batches"] = job.state["batches"]
        if job.jumps:
            job.state["harmed_at"] = None
        return metrics if rank.number in ranks_with_metric else None

    with Checkpointer(url, state, schedule=EVERY_10, rollback=WATCH) as ckpt:
        job.train(ckpt, 0, 60 if 0 in ranks_with_metric else 10**4, 1, after_step)
    return job.jumps, job.model.weight.item(), job.loader.position


@pytest.mark.parametrize(
    ("harmed_ranks", "ranks_with_metric", "goes_back"),
    [({0, 1}, {0, 1}, True), ({1}, {1}, True), ({1}, {0, 1}, False)],
    ids=["on all", "on the last stage", "in one rank's data"],
)
def test_all_ranks_go_by_the_lowest_that_has_the_metric(ranks, tmp_path, harmed_ranks, ranks_with_metric, goes_back):
    first, second = ranks(2, _on_ranks, str(tmp_path), harmed_ranks, ranks_with_metric)
    assert first == second
    jumps, weight, position = first
    if goes_back:
        assert jumps == [(position, 20)] and weight == sum(range(21))
    else:
        assert jumps == []


@pytest.mark.gpu
def test_reading_the_metric_does_not_wait_for_the_gpu(tmp_path):
    job = Troubled(harms={30}, device="cuda")
    with Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=20), rollback=WATCH) as ckpt:
        job.train(ckpt, 0, 25)
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * 10**9)
        behind = torch.cuda.current_stream().record_event()
        job.train(ckpt, 25, 39)
        assert not behind.query() and job.jumps == []
        behind.synchronize()
        job.train(ckpt, 39, 60)
    assert [back for _, back in job.jumps] == [20] and 30 not in job.batches
