"""Schedulers, copies, random streams, plain data and per-rank values."""

import argparse
import collections
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from ckpt_service import CheckpointError, PerRank, Source, load
from ckpt_service.state import random_states
from ckpt_service.state.pieces import Description
from ckpt_service.state.restore_plan import RestorePlan
from tests.support import zoo
from tests.support.zoo import assert_same, build

SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 9)], [4]),
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.StepLR(o, 2)]),
    lambda o: swa_utils.SWALR(o, 0.001),
]


def test_schedulers_go_on_with_the_same_rates(cpu_ranks):
    def scenario(rank):
        def rates(job, scheduler, steps):
            for step in steps:
                job.train(step)
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
                yield job.optimizer.param_groups[0]["lr"]

        for make in SCHEDULERS:
            job, other = build(rank, "plain"), build(rank, "plain", seed=7)
            saved, restored = make(job.optimizer), make(other.optimizer)
            list(rates(job, saved, range(3)))
            rank.restore({"scheduler": restored, **other.state}, rank.save({**job.state, "scheduler": saved}))
            assert list(rates(other, restored, range(5))) == list(rates(job, saved, range(5)))

    cpu_ranks(1, scenario)


def test_a_grad_scaler_keeps_its_scale_and_its_count(ranks):
    def scenario(rank):
        job, scaler = build(rank, "ddp"), torch.amp.GradScaler(rank.device.type, 4.0, growth_interval=2)
        for step in range(3):
            scaler.scale(job.loss(step)).backward()
            scaler.step(job.optimizer)
            scaler.update()
        restored = torch.amp.GradScaler(rank.device.type)
        rank.restore({"scaler": restored}, rank.save({"scaler": scaler}))
        assert restored.state_dict() == scaler.state_dict()
        assert (restored.get_scale(), restored.state_dict()["_growth_tracker"]) == (8.0, 1)

    ranks(2, scenario)


class Shadow:
    """An EMA that is no module, and takes over the tensors that it is given."""

    def __init__(self, model):
        self.shadows = [parameter.detach() * 0.5 for parameter in model.parameters()]

    def state_dict(self):
        return {"shadows": self.shadows, "decay": 0.5}

    def load_state_dict(self, state):
        self.shadows = state["shadows"]


def test_ema_copies_reshard(ranks):
    def make(rank, seed):
        sharded = build(rank, "fsdp2", seed).model
        averaged = swa_utils.AveragedModel(build(rank, "plain", seed).model)
        for _ in range(seed):
            averaged.update_parameters(build(rank, "plain", seed + 1).model)
        return {"module": sharded, "averaged": averaged, "shadow": Shadow(sharded)}

    def flatten(state):
        shadows = {str(at): zoo.full(tensor) for at, tensor in enumerate(state["shadow"].shadows)}
        return zoo.whole(state["module"]) | shadows | state["averaged"].cpu().state_dict()

    def save(rank):
        state = make(rank, 2)
        return rank.save(state), flatten(state)

    def restore(rank, path, expected):
        rank.restore(state := make(rank, 0), path)
        assert state["shadow"].shadows[1].placements == state["module"].embed.weight.placements
        assert_same(flatten(state), expected)

    ranks(3, restore, *ranks(2, save)[0])


def test_every_dtype_with_plain_bytes_keeps_its_bits(ranks):
    def scenario(rank):
        dtypes = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype) and "q" not in str(kind)}
        assert {torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.uint64} < dtypes
        noise = torch.Generator().manual_seed(0)

        def make(dtype, high):
            raw = torch.randint(min(high, 2 if dtype == torch.bool else 256), (5, 3 * dtype.itemsize), generator=noise)
            return raw.to(rank.device, torch.uint8).view(dtype)

        saved, restored = ({str(dtype): make(dtype, high) for dtype in sorted(dtypes, key=str)} for high in (256, 1))
        path = rank.save(
            {"listed": saved, "strided": {name: t.t() for name, t in saved.items()}, "own": PerRank(saved)}
        )
        rank.restore({"listed": restored, "strided": None, "own": PerRank(None)}, path)
        turned_back = {name: tensor.t() for name, tensor in rank.state["strided"].items()}
        for found in (restored, turned_back, rank.state["own"].value):
            for name, tensor in saved.items():
                bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}[
                    tensor.itemsize
                ]
                assert (found[name].dtype, found[name].device) == (tensor.dtype, rank.device)
                assert_same({name: found[name].view(bits)}, {name: tensor.view(bits)})

    ranks(2, scenario)


def draw(device):
    return random.random(), np.random.normal(), torch.rand(1).item(), torch.rand(1, device=device).item()


def test_each_rank_resumes_its_own_random_streams_and_new_ranks_get_distinct_ones(ranks):
    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)

    def save(rank):
        seed(rank.number)
        draw(rank.device)
        path = rank.save({"epoch": 1})
        after_save = draw(rank.device)
        seed(rank.number)
        draw(rank.device)
        assert draw(rank.device) == after_save, "the save drew a random number"
        return path, after_save

    def restore(rank, path):
        seed(0)
        rank.restore({"epoch": 0}, path)
        return draw(rank.device)

    (path, first), (_, second) = ranks(2, save)
    assert ranks(2, restore, path) == [first, second]
    grown = ranks(4, restore, path)
    assert grown[:2] == [first, second]
    assert all(len(set(stream)) == 4 for stream in zip(*grown, strict=True))
    assert ranks(4, restore, path) == grown


def test_the_generators_of_the_gpus_that_the_state_is_on_are_saved_whichever_is_current(monkeypatch):
    """Torch's table of generators is played by a dict, since no test host has several GPUs."""

    def on(*indexes):
        return [SimpleNamespace(device=torch.device("cuda", index)) for index in indexes]

    def seeds(*numbers):
        generators.update({index: torch.tensor([number], dtype=torch.uint8) for index, number in enumerate(numbers)})

    generators = {}
    for name in ("is_initialized", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device=None: generators[device.index if device else 0])
    monkeypatch.setattr(
        torch.cuda,
        "set_rng_state",
        lambda state, device=None: generators.update({device.index if device else 0: state}),
    )
    seeds(10, 11, 12, 13)
    random_states.describe(description := Description(1, devices={tensor.device for tensor in on(2, 1)}))
    stored = {"values": description.values, "rank_values": lambda name, _: [description.values[name].data]}
    plan = RestorePlan(SimpleNamespace(path="saved", world_size=1, **stored), 0, 1, True)
    plan.reads = [SimpleNamespace(shard=SimpleNamespace(tensor=tensor)) for tensor in on(2, 3)]
    seeds(0, 0, 0, 0)
    random_states.plan_restore(plan)()
    assert [state.item() for state in generators.values()] == [10, 0, 11, 12]


def test_generators_of_ones_own_are_restored_in_place(cpu_ranks):
    def scenario(rank):
        def make(seed):
            generators = torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)
            return dict(zip(("torch", "numpy", "python"), generators, strict=True))

        def use(state):
            return torch.rand(1, generator=state["torch"]).item(), state["numpy"].random(), state["python"].random()

        saved, restored = make(1), make(2)
        rank.restore(restored, rank.save(saved))
        assert use(restored) == use(saved)

    cpu_ranks(1, scenario)


def test_plain_data_keeps_its_types(ranks):
    def scenario(rank):
        data = {
            7: (1, [2.5, {3}], frozenset({"a"}), None, True),
            (1, "b"): -(10**40),
            "bytes": b"\0\xff",
            "counts": collections.Counter("abca"),
            "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
            "scalar": np.float32(0.1),
            "torch": (torch.bfloat16, torch.Size([2, 3])),
            "nested": [{"deep": (torch.arange(3, device=rank.device),)}],
            "nan": math.nan,
        }
        path = rank.save({"data": data})
        rank.restore({"data": None}, path)
        assert repr(rank.state["data"]) == repr(data)
        assert load(path)["data"]["nested"][0]["deep"][0].tolist() == [0, 1, 2]

    ranks(2, scenario)


def test_a_tensor_that_aliases_the_model_does_not_overwrite_it(cpu_ranks):
    def scenario(rank):
        model, best, other = nn.Linear(2, 2), nn.Linear(2, 2).state_dict(), nn.Linear(2, 2)
        rank.restore({"model": other, "best": other.state_dict()}, rank.save({"model": model, "best": best}))
        assert_same(other.state_dict(), model.state_dict())
        assert_same(rank.state["best"], best)

    cpu_ranks(1, scenario)


def test_what_needs_pickle_is_refused_by_its_path_on_every_rank(cpu_ranks):
    def scenario(rank):
        state = {"config": {"runs": [0, argparse.ArgumentParser() if rank.number else 1]}}
        with pytest.raises(
            CheckpointError, match=r"state\['config'\]\['runs'\]\[1\]: a argparse.ArgumentParser .* plain data"
        ):
            rank.save(state)

    cpu_ranks(2, scenario)


@pytest.mark.parametrize("kind", ["sharded", "local"])
def test_unmarked_data_that_differs_between_ranks_fails_the_save(ranks, kind):
    def scenario(rank):
        for seen in (rank.number, torch.full((3,), rank.number, device=rank.device)):
            with pytest.raises(CheckpointError, match=r"differs between ranks: seen \(ranks 0 and 1\).* PerRank"):
                rank.save({"same": 1, "seen": seen}, kind)
        rank.save({"reordered": dict([("a", 1), ("b", 2)][:: 1 - 2 * rank.number])}, kind)

    ranks(2, scenario)


def test_per_rank_values_need_on_resize_to_change_size(cpu_ranks):
    def restore(rank, path, on_resize):
        marked = PerRank(None, on_resize)
        rank.restore({"seen": marked}, path)
        return marked.value

    def refused(rank, path):
        with pytest.raises(CheckpointError, match=r"no on_resize .*: seen"):
            restore(rank, path, None)

    path = cpu_ranks(2, lambda rank: rank.save({"seen": PerRank([rank.number, 10 + rank.number])}))[0]
    assert cpu_ranks(2, restore, path, None) == load(path)["seen"] == [[0, 10], [1, 11]]
    cpu_ranks(3, refused, path)
    dealt = cpu_ranks(3, restore, path, lambda old, rank, size: [item for items in old for item in items][rank::size])
    assert dealt == [[0, 11], [10], [1]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_data_loader_goes_on_from_each_ranks_place(cpu_ranks, workers):
    def scenario(rank):
        from torchdata.stateful_dataloader import StatefulDataLoader

        def make():
            return StatefulDataLoader(range(rank.number, 40, 2), batch_size=3, shuffle=True, num_workers=workers)

        saved, restored = make(), make()
        batches = iter(saved)
        next(batches), next(batches)
        rank.restore({"loader": PerRank(restored)}, rank.save({"loader": PerRank(saved)}))
        rest = [batch.tolist() for batch in batches]
        assert len(rest) == 5
        assert [batch.tolist() for batch in restored] == rest

    cpu_ranks(2, scenario)


def test_a_stateful_data_loader_is_refused_on_more_ranks_and_starts_again_if_it_is_left_out(cpu_ranks):
    def state_of(rank, count):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return {"count": count, "loader": PerRank(StatefulDataLoader(range(rank.number, 12, rank.size)))}

    def save(rank):
        next(iter((state := state_of(rank, 1))["loader"].value))
        return rank.save(state, step=5)

    def resume(rank, path):
        with pytest.raises(CheckpointError, match="no on_resize"):
            rank.restore(state_of(rank, 0), path)
        assert (rank.restore(rank.state, path, only=["count"]).step, rank.state["count"]) == (5, 1)
        return [batch.item() for batch in rank.state["loader"].value]

    assert cpu_ranks(3, resume, cpu_ranks(2, save)[0]) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_only_restores_the_listed_keys_and_no_random_state(cpu_ranks):
    def scenario(rank):
        job, other = build(rank, "fsdp2"), build(rank, "fsdp1", seed=7)
        job.train(1)
        path, random_state = rank.save({**job.state, "epoch": 4}, step=30), torch.get_rng_state()
        assert rank.restore({**other.state, "epoch": 0}, path, only=["model"]).step == 30
        assert_same(other.whole(), zoo.whole(job.model))
        assert rank.state["epoch"] == 0
        assert torch.equal(torch.get_rng_state(), random_state)
        assert rank.restore(rank.state, Source(path, only=["epoch"], start_step=0)).step == 0
        assert (rank.state["epoch"], len(other.optimizer.state)) == (4, 0)
        with pytest.raises(CheckpointError, match="only lists modle, but the state has model"):
            rank.restore(rank.state, path, only=["modle"])
        with pytest.raises(CheckpointError, match=r"missing from the checkpoint, which has .*: scaler"):
            rank.restore({"scaler": 1}, path)
        assert rank.restore({"epoch": 0}, path).notes == ["in the checkpoint, but not in the state: model, optimizer"]

    cpu_ranks(2, scenario)


def test_after_a_failure_past_the_first_write_only_a_restore_is_allowed(cpu_ranks):
    class Fussy:
        def __init__(self, fails):
            self.fails = fails

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if self.fails:
                raise ValueError("not today")

    def scenario(rank):
        path = rank.save({"fussy": Fussy(False)})
        with pytest.raises(CheckpointError, match="on rank 1: ValueError: not today"):
            rank.restore({"fussy": Fussy(rank.number == 1)}, path)
        for call in (rank.ckpt.step, rank.ckpt.save):
            with pytest.raises(CheckpointError, match="Restore again"):
                call(2)
        rank.restore({"fussy": Fussy(False)}, path)
        assert rank.ckpt.step(2) == 2

    cpu_ranks(2, scenario)
