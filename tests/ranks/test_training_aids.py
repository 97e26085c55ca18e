"""Schedulers, gradient scalers and moving averages go on where they were."""

import torch
from torch.optim import lr_scheduler, swa_utils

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
