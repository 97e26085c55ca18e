"""An engine resumes as if it had never stopped, and moves between stages, numbers of ranks and FSDP."""

import contextlib
import functools
import math
import re

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Parts, PerRank, Rollback, Schedule, Source, follow, list_checkpoints, load
from tests.support import deepspeed, local, zoo
from tests.support.deepspeed.engines import Job, groups_of, schedule
from tests.support.processes import ROOT
from tests.support.zoo import assert_same

pytestmark = deepspeed.MARKS

LAYOUTS = [f"zero{stage}-{precision}" for stage in range(4) for precision in ("fp32", "bf16", "fp16")]
LAYOUTS += ["zero1-bf16-fp32grads", "zero2-bf16-shuffled-frozen", "zero3-bf16-subgroups-frozen", "zero3-sgd"]
LAYOUTS += ["zero1-fp16-offload", "zero2-bf16-offload", "zero3-fp32-offload", "zero3-bf16-offload-params"]
LAYOUTS = [f"{layout}-accumulate" for layout in LAYOUTS]
# These compile DeepSpeed's kernels.
OWN = [
    "zero2-bf16-offload-own",
    "zero3-bf16-pinned-own",
    "zero0-fp32-own",
    "zero0-fp16-own",
    "zero2-bf16-own",
    "zero3-fp32-own",
]


def resumed(rank, layout):
    job = Job(rank, layout)
    job.train(20 if "own" in layout else 6)  # by then the CPU kernel has rounded its powers of the betas
    path = rank.save(job.state)
    saved = job.counters(), job.working()
    expected = job.train(5), job.counters()
    fresh = Job(rank, layout, seed=1)
    used = Job(rank, layout, seed=2)
    used.train(2)
    used.take_batch()  # which leaves gradients, if it accumulates
    with torch.no_grad():
        used.loss(0)  # and gathered parameters
    for other in (fresh, used):
        assert rank.restore(other.state, path).notes == []
        assert (other.train(5), other.counters()) == expected
        assert_same(other.working(), job.working())
        assert_same(other.masters(), job.masters())
    rank.restore(job.state, path)
    assert job.counters() == saved[0]
    assert_same(job.working(), saved[1])
    assert len(set(expected[0])) == len(expected[0]) and all(map(math.isfinite, expected[0]))
    assert (saved[0][3] != Job(rank, layout).counters()[3]) == ("fp16" in layout)


@pytest.mark.sweep(*(f"cpu-{layout}" for layout in (*LAYOUTS, *OWN[:2])))
@pytest.mark.parametrize("layout", [*LAYOUTS, *OWN])
def test_the_resumed_losses_are_those_of_the_unbroken_run(ranks, layout):
    ranks(2, resumed, layout)


def test_the_example_of_the_guide_runs(cpu_ranks, tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/deepspeed.md").read_text())

    def run(rank):
        with contextlib.chdir(tmp_path):
            exec(code, {})

    cpu_ranks(2, run)
    assert [info.step for info in list_checkpoints(tmp_path / "runs/zero")][-1] == 300
    assert load(tmp_path / "runs/zero")["scheduler"] == {"last_batch_iteration": 299}


def sharded(rank, seed):
    job = zoo.build(rank, "fsdp2", seed)
    job.optimizer = zoo.adamw(groups_of(job.model))
    return job


def trained(rank, layout):
    job = Job(rank, layout)
    job.train(4)
    return rank.save(job.state, step=4), job.whole()


def passed_on(rank, layout, path, expected):
    """Restore, compare, and save again."""
    keys = ["model", "optimizer"]  # the schedulers differ
    if layout == "fsdp2":
        job = sharded(rank, 1)
        state = job.state | {"scheduler": schedule(job.optimizer)}
    else:
        job = Job(rank, layout, seed=1)
        state = job.state
        keys.append("deepspeed")
    notes = rank.restore(state, path, only=keys).notes
    found = job.whole()
    assert_same({name: found[name].to(tensor.dtype) for name, tensor in expected.items()}, expected)
    if layout != "fsdp2":
        assert job.engine.global_steps == 4
        for name, tensor in job.working().items():
            assert torch.equal(tensor, expected[name].to(tensor.dtype)), name
    path = rank.save(state, step=4)
    assert all(map(math.isfinite, job.train(2)))
    return path, notes


@pytest.mark.sweep(
    "cpu-zero1-bf16-zero3-bf16-subgroups", "cpu-zero3-bf16-zero2-fp32", "cpu-zero2-bf16-offload-own-zero3-bf16"
)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("zero1-bf16", "zero3-bf16-subgroups"),
        ("zero3-bf16", "zero2-fp32"),
        ("zero2-bf16-offload-own", "zero3-bf16"),
        ("zero2-bf16-own", "zero3-bf16-offload-own"),
    ],
)
def test_weights_and_moments_stay_equal_from_2_ranks_to_3_and_to_fsdp2_and_back(ranks, first, second):
    path, expected = ranks(2, trained, first)[0]
    path, _ = ranks(3, passed_on, second, path, expected)[0]
    path, _ = ranks(2, passed_on, "fsdp2", path, expected)[0]
    path, notes = ranks(2, passed_on, first, path, expected)[0]
    assert any("the engine counts on from its step" in note for note in notes)
    found = load(path)["model"]
    assert torch.equal(found.pop("head.weight"), expected["embed.weight"])
    assert_same(found, {name: tensor for name, tensor in expected.items() if "/" not in name})


def test_a_state_for_fsdp_and_an_engine_load_each_other_whole_and_train_alike(cpu_ranks):
    def run(rank):
        def step(job, scheduler, number):
            job.train(number)
            scheduler.step()

        plain = sharded(rank, 0)
        state = plain.state | {"scheduler": schedule(plain.optimizer)}
        for number in range(3):
            step(plain, state["scheduler"], number)
        job = Job(rank, "zero0-fp32", seed=1, gradient_clipping=0.0)
        rank.restore(job.state, rank.save(state, step=3))
        step(plain, state["scheduler"], 3)
        job.engine.backward(zoo.Job(job.engine, None, rank.device).loss(3))
        job.engine.step()
        other = sharded(rank, 2)
        scheduler = schedule(other.optimizer)
        restored = rank.restore(other.state | {"scheduler": scheduler}, rank.save(job.state, step=4))
        assert restored.notes == ["in the checkpoint, but not in the state: deepspeed"]
        torch.testing.assert_close(other.whole(), plain.whole())
        assert scheduler.state_dict() == state["scheduler"].state_dict()

    cpu_ranks(2, run)


@pytest.mark.soak
def test_each_parameter_gets_the_count_that_fused_adam_keeps_for_its_whole_group(ranks):
    def run(rank):
        job = Job(rank, "zero0-fp32-own")
        job.train(2)
        resumed = Job(rank, "zero0-fp32-own", seed=1)
        rank.restore(resumed.state, rank.save(job.state))
        resumed.train(3)
        return rank.save(resumed.state)

    states = load(ranks(2, run)[0])["optimizer"]["state"]
    assert [state["step"] for state in states.values()] == [5] * 10


@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
def test_a_snapshot_goes_to_an_engine_that_recovers_and_to_one_that_follows(ranks, layout, tmp_path):
    def run(rank):
        job = Job(rank, layout)
        with local.Checkpointer(tmp_path, job.state, schedule=Schedule(memory_every_steps=2)) as ckpt:
            job.train(2)
            ckpt.step(2)
            weights = job.working()
            expected = job.train(3)
            assert ckpt.restore().tier == "memory"
            assert job.train(3) == expected
            ckpt.restore()
            ckpt.save(2).wait()
        follower = Job(rank, f"{layout}-untrained".replace("zero2", "zero0"), seed=1)
        with contextlib.closing(follow(tmp_path)) as versions:
            next(versions).load_into(follower.engine)
        assert_same(follower.working(), weights)

    ranks(2, run)


def test_a_clone_under_tune_keeps_its_own_learning_rate(cpu_ranks):
    def run(rank):
        from ckpt_service.actors.ray_train import hyperparameters

        job = Job(rank, "zero3-bf16")
        donors = hyperparameters.read(job.state)
        hyperparameters.reapply(job.state, donors | {"optimizer.0.initial_lr": 0.02}, donors)
        assert job.engine.get_lr() == [0.02, 0.01]

    cpu_ranks(2, run)


def test_with_another_length_of_accumulation_a_resume_begins_with_a_whole_window(cpu_ranks):
    def run(rank):
        job = Job(rank, "zero2-bf16-accumulate")
        job.train(1)
        other = Job(rank, "zero2-bf16", gradient_accumulation_steps=2)
        rank.restore(other.state, rank.save(job.state))
        other.take_batch()
        assert other.engine.global_steps == 1
        other.take_batch()
        assert other.engine.global_steps == 2

    cpu_ranks(2, run)


def in_a_loop(rank, layout, url):
    """Call `step` after each batch, with NaN in one update."""
    job = Job(rank, layout)
    engine = job.engine
    losses = {}
    spoiled = []
    with local.Checkpointer(url, job.state, schedule=Schedule(every_steps=4), rollback=Rollback()) as ckpt:
        ckpt.restore()
        while engine.micro_steps < 30 or not spoiled:
            losses[engine.micro_steps] = job.take_batch()
            if engine.micro_steps == 15 and not spoiled:
                ckpt.fence()
                spoiled = [state["exp_avg"].fill_(math.nan) for state in engine.basic_optimizer.state.values()]
            ckpt.step(engine.micro_steps)
            ckpt._rank.saver.settle()
    assert list(losses.values())[:30] == Job(rank, layout).train(10)


@pytest.mark.parametrize("layout", ["zero2-bf16-offload-accumulate", "zero3-bf16-subgroups-accumulate"])
def test_scheduled_saves_wait_for_the_end_of_a_window_and_a_rollback_is_exact(ranks, layout, tmp_path):
    ranks(2, in_a_loop, layout, str(tmp_path))
    steps = [info.step for info in list_checkpoints(tmp_path)]
    assert len(steps) > 3 and all(step % 3 == 0 for step in steps)


@pytest.mark.parametrize("layout", ["zero1-bf16", "zero2-bf16-offload", "zero3-bf16-subgroups"])
def test_a_save_is_copied_while_training_goes_on_and_has_its_own_step(ranks, layout):
    def run(rank):
        job = Job(rank, layout)
        rank.use(job.state)
        saver = rank.ckpt._rank.saver
        saver.note_start()
        updates = saver.updates
        recipes = []
        for step in range(3):
            job.train(2)
            expected = job.whole()
            pending = rank.ckpt.save(step)
            boundary = saver._boundary()
            recipes.append(boundary.description.recipe)
            late = saver._overlap.late(boundary, saver.last.request)
            job.train(1)
            other = Job(rank, layout, seed=1)
            path = pending.wait().path
        sizes = boundary.geometry.sizes
        assert sizes[late].sum() > 0.9 * sizes.sum()
        assert recipes[0] is not None and recipes[0] is recipes[-1]  # it was described once
        assert saver.updates - updates == 9  # however many groups there are
        rank.restore(other.state, path)
        assert_same(other.whole(), expected)

    ranks(2, run)


def test_what_the_state_lists_keeps_its_key_and_several_engines_have_their_own(cpu_ranks):
    def run(rank):
        actor = Job(rank, "zero3-bf16")
        critic = Job(rank, "zero1-fp32", seed=1)
        reference = Job(rank, "zero3-bf16-untrained", seed=2)
        listed = {"actor": actor.engine, "adam": actor.engine.optimizer, "rate": actor.engine.lr_scheduler}
        actor.train(1)
        critic.train(2)
        path = rank.save(listed | {"others": [critic.engine, reference.engine]})
        jobs = [Job(rank, layout, seed=3) for layout in ("zero2-bf16", "zero3-fp32", "zero0-bf16-untrained")]
        listed = {"actor": jobs[0].engine, "adam": jobs[0].engine.basic_optimizer, "rate": jobs[0].engine.lr_scheduler}
        rank.restore(listed | {"others": [job.engine for job in jobs[1:]]}, path)
        assert_same(jobs[0].whole(), actor.whole())
        assert_same(jobs[1].whole(), critic.whole())
        assert_same(jobs[2].working(), reference.working())
        assert [job.counters() for job in jobs[:2]] == [actor.counters(), critic.counters()]
        return path

    parts = {f"others[0].{name}" for name in ("optimizer", "scheduler", "deepspeed")}
    assert load(cpu_ranks(2, run)[0]).keys() == {"actor", "adam", "rate", "actor.deepspeed", "others", *parts}


@pytest.mark.parametrize("layout", ["zero0-bf16", "zero2-bf16", "zero3-bf16"])
def test_weights_alone_reach_the_masters_and_outlast_a_step(cpu_ranks, layout, tmp_path):
    torch.manual_seed(5)
    torch.save(weights := zoo.Net().state_dict(), tmp_path / "weights.pt")

    def run(rank):
        job = Job(rank, layout)
        rank.restore(job.state, Source(tmp_path / "weights.pt", only=["model"]))
        for group in job.engine.optimizer.param_groups:
            group["lr"] = 0.0
        job.train(1)
        return job.working()

    found = cpu_ranks(2, run)[0]
    assert_same(found, {name: weights[name].bfloat16() for name in found})


@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
def test_a_checkpoint_of_deepspeeds_own_goes_into_an_engine_on_other_ranks(cpu_ranks, layout, tmp_path):
    def save(rank):
        job = Job(rank, layout)
        job.train(4)
        job.engine.save_checkpoint(tmp_path)
        return job.whole(), job.engine.get_lr()

    def restore(rank):
        job = Job(rank, "zero3-bf16-subgroups", seed=1)
        rank.restore(job.state, tmp_path)
        assert (job.engine.global_steps, job.engine.lr_scheduler.last_epoch) == (4, 4)
        return job.whole(), job.engine.get_lr()

    expected, rates = cpu_ranks(2, save)[0]
    found, restored_rates = cpu_ranks(3, restore)[0]
    assert_same(found, expected)
    assert restored_rates == rates


@pytest.mark.parametrize("layout", ["zero0-bf16", "zero2-bf16", "zero3-bf16"])
def test_an_engine_is_refused_where_a_restore_would_not_reach_its_masters(cpu_ranks, layout):
    def run(rank):
        engine = Job(rank, layout).engine
        for value in (engine.module, engine.optimizer, PerRank(engine), Parts(engine), nn.Sequential(engine)):
            with pytest.raises(CheckpointError, match=r"Give a Checkpointer the engine itself"):
                rank.save({"model": value})

    cpu_ranks(2, run)


def test_engines_that_are_not_supported_are_refused_by_name(cpu_ranks):
    def run(rank):
        import deepspeed
        from deepspeed.moe.layer import MoE

        config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
        layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        models = {
            "expert": MoE(4, layers[0], num_experts=2, ep_size=2),
            "pipeline": deepspeed.PipelineModule(layers, 2),
        }
        for name, model in models.items():
            engine, *_ = deepspeed.initialize(model=model, config=config)
            with pytest.raises(CheckpointError, match=f"engine with {name} parallelism"):
                rank.save({"model": engine})
        deepspeed.utils.groups.mpu = None
        engine = Job(rank, "zero3-bf16").engine
        engine.optimizer.offloaded_states.add("optim_states")  # `offload_states` does nothing on a CPU
        with pytest.raises(CheckpointError, match=r"call reload_states\(\) first"):
            rank.save({"model": engine})

    cpu_ranks(2, run)


def test_a_setting_that_deepspeeds_adam_would_ignore_is_a_mismatch(cpu_ranks):
    def run(rank):
        plain = sharded(rank, 0)
        plain.optimizer = torch.optim.AdamW(groups_of(plain.model), amsgrad=True)
        plain.train(1)
        with pytest.raises(CheckpointError, match=r"does not have: optimizer \(amsgrad\)"):
            rank.restore(Job(rank, OWN[0]).state, rank.save(plain.state), only=["model", "optimizer"])

    cpu_ranks(2, run)


@pytest.mark.soak
@pytest.mark.parametrize("stage", [2, 3])
def test_zenflow_is_refused_by_name(cpu_ranks, stage):
    def run(rank):
        zenflow = {"select_strategy": "step", "select_interval": 4, "update_interval": 2}
        zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}, "zenflow": zenflow}
        job = Job(rank, f"zero{stage}-bf16-own", zero_optimization=zero)
        with pytest.raises(CheckpointError, match="engine with ZenFlow,"):
            rank.save(job.state)

    cpu_ranks(2, run)


def branched(rank, layout, url):
    job = Job(rank, layout)
    wholes = []
    with local.Checkpointer(url, job.state) as ckpt:
        for step in (1, 2):
            job.train(1)
            wholes.append(job.whole())
            ckpt.save(step).wait()
    grown = Job(rank, layout, seed=1, model=functools.partial(zoo.Net, zoo.WORDS + 8))
    grown.train(3)
    rates = grown.engine.get_lr()
    expected = zoo.resized(zoo.averaged(wholes), grown.whole())
    rank.restore(grown.state, Source(url, average=2, resize=True, hyperparameters="live"))
    assert_same(grown.whole(), expected)
    working = grown.working()
    assert_same(working, {name: expected[name].to(tensor.dtype) for name, tensor in working.items()})
    assert grown.engine.get_lr() == rates != job.engine.get_lr()


@pytest.mark.sweep("cpu-zero3-bf16")
@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
def test_an_engine_grows_from_an_average_and_keeps_its_own_schedule(ranks, layout, tmp_path):
    ranks(2, branched, layout, str(tmp_path))
