"""Each rank's random streams, and the generators in its state."""

import random
from types import SimpleNamespace

import numpy as np
import torch

from ckpt_service.state import random_states
from ckpt_service.state.pieces import Description
from ckpt_service.state.restore_plan import RestorePlan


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
