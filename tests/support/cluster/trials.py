"""Functions for Tune's trials, whose every number tells the learning rates that led to it."""

import os
import signal
from pathlib import Path

import torch
from ray import tune

from ckpt_service import Schedule, load, ray_train


class Climber:
    """Each step adds the learning rate to the weight, and notes it in the state."""

    def __init__(self, lr):
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=lr, maximize=True)
        self.state = {"model": self.model, "optimizer": self.optimizer, "rates": []}

    def step(self):
        self.model.weight.grad = torch.ones_like(self.model.weight)
        self.optimizer.step()
        self.state["rates"].append(self.optimizer.param_groups[0]["lr"])
        return {"height": self.model.weight.item()}


def rates_in(checkpoint):
    loaded = load(checkpoint)
    assert loaded["model"]["weight"].item() == sum(loaded["rates"])
    return loaded["rates"]


def trial(config):
    """It saves at each second step. It is killed once, after a save at `dies_at` of which Tune has not heard."""
    config = config | config.get(f"with rate {config['lr']:g}", {})
    job = Climber(config["lr"])
    marker = Path(config["folder"], f"{tune.get_context().get_trial_id()} has died")
    with ray_train.checkpointer(job.state, schedule=Schedule(every_steps=2)) as ckpt:
        step = ckpt.restore().step
        began = step
        while step < config["steps"]:
            step += 1
            metrics = job.step() | {"began": began}
            if step == config.get("dies_at") and not marker.exists():
                ckpt.save(step, metrics=metrics).wait()
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if config.get("reports"):
                ckpt.step(step)
                if step % 2 == 0:
                    tune.report(metrics | {"step": step})
            else:
                ckpt.step(step, metrics)
