"""Train with a TrainerGroup, while an evaluator in a Ray task follows the run: `python evaluator.py URL [STEPS]`."""

import sys

import ray
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckpt_service import Keep, Schedule, TrainerGroup, follow


def make_model():
    return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))


def error(model, x):
    return (model(x) - (3 * x).sin()).square().mean()


class Task:
    def setup(self, ctx):
        self.model = fully_shard(make_model().to(ctx.device), mesh=ctx.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        return {"model": self.model, "optimizer": self.optimizer}

    def step(self, ctx):
        loss = error(self.model, torch.rand(64, 1, device=ctx.device) * 2 - 1)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss}


@ray.remote(num_cpus=0)
def evaluate(url):
    """Score the newest weights again and again, until the job has finished."""
    model, held_out, scores = make_model(), torch.linspace(-1, 1, 200)[:, None], []
    for version in follow(url):
        version.load_into(model)
        scores.append((version.step, error(model, held_out).item()))
        print(f"step {version.step}, from {version.tier}: error {scores[-1][1]:.4f}")
    return scores


def main(url, steps=300):
    ray.init(ignore_reinit_error=True)
    schedule = Schedule(every_steps=100, memory_every_steps=10)
    with TrainerGroup(Task, url, workers=2, use_gpu=False, schedule=schedule, keep=Keep(last=2)) as group:
        scoring = evaluate.remote(group.status().url)
        group.train(int(steps))
    scores = ray.get(scoring)
    print(f"{len(scores)} versions were scored. The last, of step {scores[-1][0]}, has the error {scores[-1][1]:.4f}")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:])
