"""Each kind of optimizer reshards with the right bits, or is refused by name."""

import functools

import pytest
import torch
from torch import nn, optim

from ckpt_service import CheckpointError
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


@pytest.mark.sweep("cpu-AdamW", "cpu-SGD")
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


def test_another_kind_of_optimizer_is_refused(cpu_ranks):
    def scenario(rank):
        path = rank.save(build(rank, "ddp").state)
        with pytest.raises(CheckpointError, match=r"optimizer \(saved AdamW, here SGD\)"):
            rank.restore(build(rank, "ddp", 0, optim.SGD).state, path)

    cpu_ranks(2, scenario)
