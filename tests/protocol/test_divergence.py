"""NaN and infinities: which are divergence, what is kept then, and who is told."""

import json
import math

import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver

from ckpt_service import CheckpointError, Keep, Schedule, follow, list_checkpoints, load
from tests.support import zoo
from tests.support.counting import Counting, steps_in
from tests.support.local import Checkpointer, connect
from tests.support.offline import command, report_of
from tests.support.waiting import until


def listed(url):
    return [(info.step, info.diverged) for info in list_checkpoints(url)]


def poison(tensor, value=math.nan):
    tensor.detach().view(-1)[-1] = value


def diverged_run(url, **options):
    """Steps 1 and 2 are good, and 3 has diverged."""
    job = Counting()
    with Checkpointer(url, job.state, **options) as ckpt:
        for step in (1, 2, 3):
            job.step()
            poison(job.model.weight) if step == 3 else None
            info = ckpt.save(step, metrics={"loss": -step}).wait()
    return info


@pytest.mark.parametrize("keep", [Keep(last=2), None])
@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_job_that_diverges_stops_and_the_next_goes_on_from_the_last_good_step(tmp_path, keep):
    job, message = Counting(), r"3 saves in a row .* step 70 has diverged.* model.weight.* that of step 40"
    with Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=10), keep=keep) as ckpt:
        for step in range(1, 71):
            job.step()
            poison(job.model.weight) if step == 45 else None
            ckpt.step(step)
        status = until(lambda: (found := connect(tmp_path).status()).commits == 7 and found)
        assert (status.latest.step, status.diverged.step) == (40, 70)
        with pytest.raises(CheckpointError, match=message):
            until(lambda: ckpt.step(70) is None)
    assert listed(tmp_path) == [(step, []) for step in range(30 if keep else 10, 41, 10)] + [(70, ["model.weight"])]
    job = Counting()
    with Checkpointer(tmp_path, job.state) as ckpt:
        restored = ckpt.restore()
    assert job.steps() == {restored.step} == {40} and "step 70 has diverged" in restored.notes[0]
    assert steps_in(load(tmp_path)) == {40}


def test_a_loop_that_only_saves_is_stopped_too_and_goes_on_after_a_restore(tmp_path):
    job = Counting()
    with Checkpointer(tmp_path, job.state, keep=Keep(last=1)) as ckpt:
        ckpt.save(0).wait()
        poison(job.model.weight)
        assert [ckpt.save(step).wait().is_good for step in (1, 2, 3)] == [False] * 3
        with pytest.raises(CheckpointError, match=r"step 3 has diverged.* that of step 0"):
            ckpt.save(4)
        assert ckpt.restore().step == 0
        job.step()
        assert ckpt.save(1).wait().is_good and [ckpt.step(1) for _ in range(5)] == [1] * 5
    assert listed(tmp_path) == [(3, ["model.weight"]), (1, [])]


@pytest.mark.parametrize(("has_good", "waits"), [(True, False), (False, True)])
def test_a_job_does_not_end_well_on_divergence_that_it_has_not_seen_or_with_nothing_good(tmp_path, has_good, waits):
    job, remedy = Counting(), "that of step 1" if has_good else "no good checkpoint"
    with (
        pytest.raises(CheckpointError, match=f"step 2 has diverged.*{remedy}"),
        Checkpointer(tmp_path, job.state) as ckpt,
    ):
        ckpt.save(1).wait() if has_good else None
        poison(job.model.weight, -math.inf)
        save = ckpt.save(2)
        save.wait() if waits else None
    with Checkpointer(tmp_path, job.state) as ckpt:
        if has_good:
            assert ckpt.restore().step == 1
        else:
            with pytest.raises(CheckpointError, match="no good checkpoint to restore"):
                ckpt.restore()


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_one_number_in_one_ranks_shard_of_the_optimizer_is_enough(ranks, tmp_path, layout):
    def scenario(rank):
        job = zoo.build(rank, layout)
        with Checkpointer(tmp_path, job.state) as ckpt:
            job.train(1)
            truth, good = job.whole(), ckpt.save(1)
            job.train(2)
            if rank.number == 1:
                moments = (state["exp_avg_sq"] for state in job.optimizer.state.values())
                local = next(filter(torch.numel, (one.to_local() if layout == "fsdp2" else one for one in moments)))
                local.view(-1)[0] = math.inf
            (name,) = ckpt.save(2).wait().diverged
            assert good.wait().is_good and name.startswith("optimizer.model.") and name.endswith(".exp_avg_sq")
            assert ckpt.restore().step == 1
        zoo.assert_same(job.whole(), truth)

    ranks(2, scenario)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
        self.register_buffer("cache", torch.zeros(4), persistent=False)
        self.register_buffer("mean", torch.zeros(4))
        self.observer = MinMaxObserver()


def test_masks_observers_metrics_and_a_scalers_overflow_are_no_divergence(tmp_path, device):
    model, scaler = Masked().to(device), torch.amp.GradScaler(device, init_scale=1e38)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "scaler": scaler}
    state["best"] = torch.tensor(math.inf)
    with Checkpointer(tmp_path, state) as ckpt:
        assert ckpt.save(0).wait().is_good
        scaler.scale(100 * model.observer(model(torch.ones(4, device=device))).sum()).backward()
        assert not model.bias.grad.isfinite().any()
        scaler.step(state["optimizer"])
        scaler.update()
        assert ckpt.save(1, metrics={"loss": math.nan}).wait().is_good
        model.observer.reset_min_max_vals()
        model.cache.fill_(math.nan)
        model.register_buffer("later", model.mask.clone())
        assert ckpt.save(2).wait().is_good


@pytest.mark.parametrize("schedule", [Schedule(), Schedule(memory_every_steps=1)], ids=["storage", "memory"])
def test_a_buffer_that_was_finite_in_an_earlier_jobs_last_good_state_counts(tmp_path, schedule):
    first = Checkpointer(tmp_path, {"model": Masked()}, schedule=schedule)
    first.step(1) if schedule.memory_every_steps else first.save(1).wait()
    until(lambda: (status := connect(tmp_path).status()).latest or status.snapshot_step)
    first.__exit__(RuntimeError, None, None)
    model = Masked()
    with Checkpointer(tmp_path, {"model": model}, schedule=schedule) as ckpt:
        assert ckpt.restore().step == 1
        poison(model.mean)
        assert [ckpt.save(step).wait().diverged for step in (2, 3)] == [["model.mean"]] * 2
        model.mean.zero_()
        assert ckpt.save(4).wait().is_good


def test_the_last_good_snapshot_stays_and_one_that_diverges_stops_the_job(tmp_path):
    job, schedule = Counting(), Schedule(every_steps=10**6, memory_every_steps=1)
    with Checkpointer(tmp_path, job.state, schedule=schedule) as ckpt:
        for step in (1, 2):
            job.step()
            ckpt.step(step)
            until(lambda step=step: connect(tmp_path).status().snapshot_step == step)
        poison(job.model.weight)
        steps = iter(range(3, 10**6))
        with pytest.raises(CheckpointError, match="has diverged"):
            until(lambda: ckpt.step(next(steps)) is None)
        restored = ckpt.restore()
        assert (restored.step, restored.tier, job.steps()) == (2, "memory", {2})
    assert [info.diverged for info in list_checkpoints(tmp_path)] == [["model.weight"]]


def test_with_check_finite_off_no_checkpoint_has_diverged(tmp_path):
    assert diverged_run(tmp_path / "unchecked", check_finite=False, keep=Keep(last=1)).is_good
    assert listed(tmp_path / "unchecked") == [(3, [])]
    diverged_run(tmp_path / "checked")
    job = Counting()
    with Checkpointer(tmp_path / "checked", job.state, check_finite=False) as ckpt:
        assert (ckpt.restore().step, job.model.weight.isnan().sum()) == (3, 1)


def test_readers_name_the_step_to_ask_for_and_get_what_they_name(tmp_path):
    url, advice = tmp_path / "run", "step 3 has diverged.*model.weight.*ask for it with step=2"
    path = diverged_run(url, keep=Keep(last=2, best=1, metric="loss")).path
    with pytest.raises(CheckpointError, match=advice):
        load(url)
    for name in ("export", "copy"):
        assert "--step 2" in command(name, url, tmp_path / name, status=1) and not (tmp_path / name).exists()
    assert steps_in(load(url, step=2)) == steps_in(load(url, step="best")) == {2}
    assert [version.step for version in follow(url)] == [2]
    command("copy", url, tmp_path / "post-mortem", "--step", 3)
    for source in (path, tmp_path / "post-mortem"):
        assert load(source)["model"]["weight"].isnan().sum() == 1
    job = Counting()
    with Checkpointer(tmp_path / "other", job.state, init_from=url) as ckpt:
        assert job.steps() == {0} and ckpt.restore().step == 2 and job.steps() == {2}
        assert "has diverged" in ckpt.restore(tmp_path / "post-mortem").notes[0]


def test_the_commands_say_so_and_name_the_tensors(tmp_path):
    url = tmp_path / "run"
    path = diverged_run(url).path
    *good, last = command("ls", url).splitlines()
    assert last.endswith("diverged in model.weight") and "diverged" not in "".join(good[1:]).replace(str(url), "")
    assert "diverged in model.weight" in command("show", url)
    assert json.loads(command("show", url, "--json"))["not_finite"] == ["model.weight"]
    assert f"DIVERGED  {path}\n  it has NaN or an infinity in model.weight" in command("verify", url, status=1)
    said = "step 3 has diverged, with NaN or an infinity in model.weight"
    assert said in command("report", url, "--html", tmp_path / "page") and said in (tmp_path / "page").read_text()
    assert report_of(url)["divergences"][0]["step"] == 3
    status = command("status", url, status=1)
    assert said in status and "latest      step 2" in status
    with Checkpointer(url, Counting().state) as ckpt:
        ckpt.restore()
    assert "DIVERGED" in command("verify", url), "the run has got over it"


def test_a_save_that_has_diverged_is_never_a_base(tmp_path):
    model = nn.ParameterList([torch.ones(5000), torch.ones(10)])
    with Checkpointer(tmp_path, {"model": model}, incremental=True, keep=Keep(last=1)) as ckpt:
        base = ckpt.save(1).wait()
        poison(model[0])
        assert [ckpt.save(step).wait().base for step in (2, 3)] == [None, None]
        poison(model[0], 1)
        assert ckpt.save(4).wait().base == base.path
    assert listed(tmp_path) == [(1, []), (3, ["model.0"]), (4, [])]
