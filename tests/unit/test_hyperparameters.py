"""A clone goes on as a trial would that had had its hyperparameters, and its donor's schedule, from the start."""

import copy

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from ckpt_service.actors.ray_train import hyperparameters
from ckpt_service.format.envelope import pack, unpack

SCHEDULERS = {
    "none": lambda optimizer, lr: lr_scheduler.ConstantLR(optimizer, factor=1),
    "steps": lambda optimizer, lr: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warm-up from zero": lambda optimizer, lr: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "one cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, 20),
    "in sequence": lambda optimizer, lr: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [7]
    ),
}


def build(lr, decay, scheduler=None):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "weight_decay": one} for one in (decay, 0)]
    state = {"optimizer": torch.optim.AdamW(groups, lr=lr)}
    if scheduler:
        state["scheduler"] = scheduler(state["optimizer"], lr)
    return state


def train(state, steps):
    seen = []
    for _ in range(steps):
        groups = state["optimizer"].param_groups
        seen += [float(group[field]) for group in groups for field in ("lr", "weight_decay")]
        seen += state["scheduler"].get_last_lr()
        state["optimizer"].step()
        state["scheduler"].step()
    return seen


def clone(own, donor, change):
    built = hyperparameters.read(own)
    donors = unpack(pack(hyperparameters.read(donor)))
    change(donor)
    for key, value in own.items():
        value.load_state_dict(copy.deepcopy(donor[key].state_dict()))
    hyperparameters.reapply(own, built, donors)
    return own


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_schedule_goes_on_from_the_donors_place_at_the_clones_rate(scheduler):
    cloned = clone(build(np.float64(0.3), 0.2, scheduler), build(0.1, 0, scheduler), lambda donor: train(donor, 5))
    unbroken = build(0.3, 0.2, scheduler)
    train(unbroken, 5)
    assert train(cloned, 6) == pytest.approx(train(unbroken, 6), rel=1e-12)


def test_a_schedulers_own_setting_is_the_clones():
    own = build(1, 0, lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, 0.25))
    donor = build(1, 0, lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert train(clone(own, donor, lambda donor: train(donor, 2)), 2)[::6] == [1 / 4, 1 / 16]


def test_what_training_has_changed_stays_and_a_tensor_stays_a_tensor():
    def change(donor):
        donor["optimizer"].param_groups[0].update(lr=torch.tensor(0.5), eps=0.125)

    group = clone(build(torch.tensor(4.0), 0), build(torch.tensor(1.0), 0), change)["optimizer"].param_groups[0]
    assert (group["lr"].item(), group["eps"]) == (2, 0.125)
