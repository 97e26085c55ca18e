"""Optimizer state lands on the right parameters, with the right bits, or is refused by name."""

import functools

import pytest
import torch
from torch import nn, optim

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.zoo import assert_same, build

ELEMENTWISE = {
    "Adadelta": {},
    "Adagrad": {},
    "Adam": {"amsgrad": True},
    "Adamax": {},
    "AdamW": {},
    "ASGD": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9},
}


def test_every_optimizer_of_torch_is_tested_here():
    names = {name for name, kind in vars(optim).items() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)}
    assert names == {*ELEMENTWISE, "Adafactor", "Muon", "LBFGS", "SparseAdam", "Optimizer"}


def resume(rank, saved_as, restored_as, optimizer, kind="sharded"):
    """Train, save, restore into a fresh job, and compare. On the same layout, compare the next steps too."""
    job, other = build(rank, saved_as, 0, optimizer), build(rank, restored_as, 7, optimizer)
    job.train(1, 2)
    restored = rank.restore(other.state, rank.save(job.state, kind))
    assert_same(other.whole(), job.whole())
    losses = other.train(3, 4)
    assert losses == (job.train(3, 4) if saved_as == restored_as else pytest.approx(job.train(3, 4), rel=1e-3))
    return restored


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_optimizers_reshard(ranks, name):
    def scenario(rank):
        make = functools.partial(getattr(optim, name), lr=0.01, **ELEMENTWISE[name])
        # Rprop assigns through a mask, which DTensor cannot.
        layouts = ["plain", "fsdp1", "fsdp1-orig"] + ["fsdp2"] * (name != "Rprop")
        for at, layout in enumerate(layouts):
            assert resume(rank, layout, layouts[at - 1], make).notes == []
            resume(rank, layout, layout, make)

    ranks(2, scenario)


@pytest.mark.parametrize("layout", ["plain", "fsdp1", "fsdp2"])
def test_fused_foreach_and_capturable_variants(ranks, layout):
    def scenario(rank):
        for variant in ["fused", "foreach"] + ["capturable"] * (rank.device.type == "cuda"):
            make = functools.partial(optim.AdamW, lr=0.01, **{variant: True})
            resume(rank, layout, layout, make)
            job, other = build(rank, "fsdp2", 0, make), build(rank, layout, 7, optim.AdamW)
            job.train(1)
            (note,) = rank.restore(other.state, rank.save(job.state)).notes
            assert f"{variant}=True in place of" in note
            assert other.train(2, 3) == pytest.approx(job.train(2, 3), rel=1e-4)

    ranks(2, scenario)


def muon(parameters):
    return optim.Muon([parameter for parameter in parameters if parameter.ndim == 2], lr=0.01)


@pytest.mark.parametrize(("make", "layout"), [(optim.Adafactor, "ddp"), (muon, "fsdp2")], ids=["Adafactor", "Muon"])
def test_optimizers_that_see_whole_matrices_reshard_exactly(ranks, make, layout):
    """Adafactor's step does not run on DTensors, but its state passes through FSDP2 all the same."""

    def save(rank):
        resume(rank, layout, layout, make)
        job = build(rank, layout, 0, make)
        job.train(1)
        return rank.save(job.state), job.whole()

    def pass_on(rank, layout, path, whole):
        job = build(rank, layout, 7, make)
        rank.restore(job.state, path)
        assert_same(job.whole(), whole)
        return rank.save(job.state), whole

    ranks(1, pass_on, "plain", *ranks(3, pass_on, "fsdp2", *ranks(2, save)[0])[0])


def test_factored_state_is_refused_by_fsdp1(cpu_ranks):
    def scenario(rank):
        job = build(rank, "plain", 0, optim.Adafactor)
        job.train(1)
        path = rank.save(job.state)
        with pytest.raises(CheckpointError, match=r"about the whole parameter.* local save.*: optimizer.model.gain"):
            rank.restore(build(rank, "fsdp1-orig", 7, optim.Adafactor).state, path)

    cpu_ranks(2, scenario)


class EightBit(optim.Optimizer):
    """Momentum in blocks of four bytes with a scale each, over whatever part of a parameter it is given."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            weights, grad = (getattr(t, "_local_tensor", t).view(-1) for t in (parameter, parameter.grad))
            blocks = nn.functional.pad(grad, (0, -len(grad) % 4)).view(-1, 4)
            if state:
                blocks = blocks + 0.9 * state["codes"] * state["scales"]
            state["scales"] = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            state["codes"] = (blocks / state["scales"]).round().to(torch.int8)
            weights -= 0.05 * blocks.view(-1)[: len(weights)]


@pytest.mark.parametrize(
    ("layout", "make"),
    [("fsdp1", EightBit), ("fsdp1-orig", EightBit), ("fsdp2", EightBit), ("fsdp1-orig", optim.Adafactor)],
)
def test_state_bound_to_a_shard_takes_a_local_save_and_the_same_layout(ranks, layout, make):
    def save(rank):
        job, other = build(rank, layout, 0, make), build(rank, layout, 7, make)
        job.train(1, 2)
        with pytest.raises(CheckpointError, match=r"bound to this rank's shard .* optimizer.model.\w+.* kind='local'"):
            rank.save(job.state)
        path, weights = rank.save(job.state, "local"), zoo.whole(job.model)
        rank.restore(other.state, path)
        for restored, saved in zip(other.model.parameters(), job.model.parameters(), strict=True):
            if job.optimizer.state.get(saved):
                assert_same(other.optimizer.state[restored], job.optimizer.state[saved])
        assert other.train(3, 4) == job.train(3, 4)
        return path, weights

    def restore(rank, layout, path, weights):
        job = build(rank, layout, 7, make)
        with pytest.raises(CheckpointError, match=r"bound to the shards that it was saved from.*: optimizer.model.\w+"):
            rank.restore(job.state, path)
        rank.restore(job.state, path, only=["model"])
        assert_same(zoo.whole(job.model), weights)

    saved = ranks(2, save)[0]
    ranks(3, restore, layout, *saved)
    ranks(2, restore, "fsdp1" if layout == "fsdp2" else "fsdp2", *saved)


def test_lbfgs_and_sparse_adam_resume_on_a_plain_model(cpu_ranks):
    def scenario(rank):
        def train(model, optimizer):
            def closure():
                optimizer.zero_grad()
                loss = model(torch.tensor([1, 3])).sin().sum()
                loss.backward()
                return loss

            return [optimizer.step(closure).item() for _ in range(2)]

        for make in (functools.partial(optim.LBFGS, lr=0.1, max_iter=3), optim.SparseAdam):
            models = [nn.Embedding(5, 3, sparse=make is optim.SparseAdam) for _ in range(2)]
            saved, restored = ({"model": model, "optimizer": make(list(model.parameters()))} for model in models)
            train(*saved.values())
            rank.restore(restored, rank.save(saved))
            assert train(*restored.values()) == train(*saved.values())

    cpu_ranks(1, scenario)


@pytest.mark.parametrize("layout", ["plain", "fsdp1", "fsdp2"])
def test_saving_an_optimizer_that_never_stepped_changes_nothing(ranks, layout):
    def scenario(rank):
        saved, untouched, rolled_back = build(rank, layout), build(rank, layout), build(rank, layout, seed=7)
        path = rank.save(saved.state)
        assert not saved.optimizer.state
        rolled_back.train(5)
        rank.restore(rolled_back.state, path)
        assert not rolled_back.optimizer.state
        assert saved.train(1, 2) == untouched.train(1, 2) == rolled_back.train(1, 2)
        assert_same(saved.whole(), untouched.whole())

    ranks(2, scenario)


@pytest.mark.parametrize("layout", ["plain", "fsdp1", "fsdp1-orig", "fsdp2"])
def test_a_fresh_optimizer_with_gradients_present_gets_its_state(ranks, layout):
    def scenario(rank):
        job, other = build(rank, layout), build(rank, layout, seed=7)
        job.train(1, 2)
        other.loss(1).backward()
        rank.restore(other.state, rank.save(job.state))
        assert other.train(3) == job.train(3)
        assert_same(other.whole(), job.whole())

    ranks(2, scenario)


class WithSpare(zoo.Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.randn(5))


def test_a_parameter_that_never_had_a_gradient_keeps_no_state(ranks):
    def scenario(rank):
        job = build(rank, "plain", model=WithSpare)
        job.train(1)
        path = rank.save(job.state)
        assert "spare/exp_avg" not in job.whole()
        for layout in ("plain", "fsdp1-orig", "fsdp2"):
            other = build(rank, layout, seed=7, model=WithSpare)
            rank.restore(other.state, path)
            assert_same(other.whole(), job.whole())
        # One flat parameter has one state for all of its unit.
        flat = build(rank, "fsdp1", seed=7, model=WithSpare)
        assert rank.restore(flat.state, path).notes == [
            "no state in optimizer, so zeros in their FSDP1 unit's: model.spare"
        ]
        assert not flat.whole()["spare/exp_avg"].any()

    ranks(2, scenario)


def test_steps_that_differ_within_a_flat_parameter_are_refused(cpu_ranks):
    def scenario(rank):
        job = build(rank, "plain")
        job.train(1)
        job.optimizer.state[job.model.gain]["step"] += 1
        with pytest.raises(CheckpointError, match=r"different within one FSDP1 unit.*: optimizer.model.gain.step"):
            rank.restore(build(rank, "fsdp1").state, rank.save(job.state))

    cpu_ranks(2, scenario)


class Counting(optim.Optimizer):
    """Keeps its count in the given form, and its momentum in bfloat16."""

    def __init__(self, parameters, start):
        super().__init__(parameters, {})
        self.start = start

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["step"] = state.get("step", self.start) + 1
                state["momentum"] = state.get("momentum", 0) + parameter.grad.bfloat16()
                parameter -= 0.1 * state["momentum"].float() / float(state["step"])


@pytest.mark.parametrize("start", [0, 0.0, torch.tensor(0), torch.zeros(1)], ids=["int", "float", "0-d", "1-d"])
def test_every_form_of_step_and_state_of_another_dtype_keep_their_bits(ranks, start):
    def scenario(rank):
        make = functools.partial(Counting, start=start)
        job = build(rank, "plain", 0, make)
        job.train(1, 2)
        path = rank.save(job.state)
        for layout in ("fsdp1", "fsdp1-orig", "fsdp2", "plain"):
            other = build(rank, layout, 7, make)
            rank.restore(other.state, path)
            path = rank.save(other.state)
        assert_same(other.whole(), job.whole())
        assert other.whole()["gain/momentum"].dtype == torch.bfloat16
        assert type(other.whole()["gain/step"]) is type(start)

    ranks(2, scenario)


def test_every_field_of_every_group_survives(ranks):
    def scenario(rank):
        def make(parameters, **extra):
            parameters = list(parameters)
            return optim.Adam([{"params": parameters[:3], **extra}, {"params": parameters[3:]}], foreach=False)

        fields = {"lr": torch.tensor(0.125), "betas": (0.5, 0.75), "initial_lr": 0.3, "tags": {"decay", 1}}
        job, other = build(rank, "fsdp2", 0, functools.partial(make, **fields)), build(rank, "plain", 7, make)
        job.train(1)
        rank.restore(other.state, rank.save(job.state))
        for restored, saved in zip(other.optimizer.param_groups, job.optimizer.param_groups, strict=True):
            assert restored | {"params": None} == saved | {"params": None}
        assert torch.is_tensor(other.optimizer.param_groups[0]["lr"])

        ungrouped = build(rank, "plain", 7, optim.Adam)
        with pytest.raises(CheckpointError, match=r"grouped differently: group 0 has .* saved groups \[0, 1\]"):
            rank.restore(ungrouped.state, rank.save(job.state))

    ranks(2, scenario)


def test_two_optimizers_on_one_model_do_not_collide(ranks):
    def scenario(rank):
        def make(layout, seed):
            job = build(rank, layout, seed)
            return job, {**job.state, "second": optim.Adam(job.model.parameters(), betas=(0.1, 0.2), foreach=False)}

        (job, state), (other, other_state) = make("fsdp1", 0), make("fsdp2", 7)
        job.train(1)
        state["second"].step()
        rank.restore(other_state, rank.save(state))
        assert_same(other.whole(), job.whole())
        assert_same(zoo.whole(other.model, other_state["second"]), zoo.whole(job.model, state["second"]))

    ranks(2, scenario)


def test_a_bare_parameter_is_trained_beside_the_model(cpu_ranks):
    def scenario(rank):
        def make():
            model, temperature = nn.Linear(2, 2), nn.Parameter(torch.randn(()))
            return {
                "model": model,
                "temperature": temperature,
                "optimizer": optim.Adam([temperature, *model.parameters()]),
            }

        saved, restored = make(), make()
        (saved["model"](torch.ones(2)).sum() * saved["temperature"]).backward()
        saved["optimizer"].step()
        rank.restore(restored, rank.save(saved))
        assert rank.state["temperature"] is restored["temperature"]
        assert restored["temperature"].item() == saved["temperature"].item()
        assert_same(*(state["optimizer"].state[state["temperature"]] for state in (restored, saved)))

    cpu_ranks(1, scenario)


def test_a_lora_model_reshards_and_another_trainable_set_is_refused_before_any_change(ranks):
    def scenario(rank):
        from peft import LoraConfig, get_peft_model

        def make(layout, seed, thaw=False):
            torch.manual_seed(seed)
            model = get_peft_model(zoo.Net(), LoraConfig(r=2, target_modules=["up"], init_lora_weights=False))
            model.base_model.model.gain.requires_grad_(thaw)
            model = zoo.wrap(rank, model, layout)
            return zoo.Job(model, zoo.adamw([p for p in model.parameters() if p.requires_grad]), rank.device)

        job, other, thawed = make("fsdp2", 0), make("fsdp1-orig", 7), make("fsdp2", 7, thaw=True)
        job.train(1, 2)
        path, before = rank.save(job.state), thawed.whole()
        rank.restore(other.state, path)
        assert_same(other.whole(), job.whole())
        assert len(load(path)["optimizer"]["state"]) == 4
        with pytest.raises(CheckpointError, match=r"here, but not at the save: model.base_model.model.gain"):
            rank.restore(thawed.state, path)
        assert_same(thawed.whole(), before)
        with pytest.raises(CheckpointError, match=r"at the save, but not here: model.base_model.model.gain"):
            rank.restore(job.state, rank.save(thawed.state))

    ranks(2, scenario)


def test_another_kind_of_optimizer_is_refused(cpu_ranks):
    def scenario(rank):
        path = rank.save(build(rank, "ddp").state)
        with pytest.raises(CheckpointError, match=r"optimizer \(saved AdamW, here SGD\)"):
            rank.restore(build(rank, "ddp", 0, optim.SGD).state, path)

    cpu_ranks(2, scenario)
