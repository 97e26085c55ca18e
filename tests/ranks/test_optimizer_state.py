"""Optimizer state lands on the right parameters, whichever have state and whoever trains them."""

import functools

import pytest
import torch
from torch import nn, optim

from ckpt_service import CheckpointError, load
from tests.support import zoo
from tests.support.zoo import assert_same, build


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
            "no state in optimizer, so zeros in their flat tensor's: model.spare"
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
