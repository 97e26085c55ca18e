"""What a TorchTrainer's workers run."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from ckpt_service import Rollback, Schedule, ray_train
from tests.support import zoo
from tests.support.counting import Counting
from tests.support.troubled import Troubled

STEPS = 9


def loop(config):
    """At step 6 of the first try, rank 1 dies or waits to be killed. Ray Train has not heard of that step's save."""
    folder, size = Path(config["folder"]), dist.get_world_size()
    rank = SimpleNamespace(
        size=size, device=torch.device("cpu"), mesh=lambda *shape: dist.init_device_mesh("cpu", shape)
    )
    job = zoo.build(rank, "fsdp2")
    with ray_train.checkpointer(job.state, schedule=config["schedule"]) as ckpt:
        restored = ckpt.restore()
        step = restored.step
        (folder / "resumed").write_text(f"{step} {restored.tier} {size}")
        while step < STEPS:
            step = ckpt.step(step + 1, {"loss": job.train(step + 1)[0]})
            if step == 6 and restored.step == 0:
                ckpt.save(6).wait()
                if dist.get_rank() == 1:
                    (folder / "victim").write_text(str(os.getpid()))
                    os.kill(os.getpid(), config["signal"])
                dist.barrier()


def diverging_loop(_config):
    """Steps 1 and 2 are good, and step 3 has diverged."""
    job = Counting()
    with ray_train.checkpointer(job.state) as ckpt:
        for step in (1, 2, 3):
            job.step()
            if step == 3:
                job.model.weight.detach()[0, 0] = torch.nan
            ckpt.save(step).wait()
            ckpt.step(step)


def troubled_loop():
    def together(metrics):
        dist.barrier()
        return metrics

    job = Troubled(nans={15}, harms={60})
    rollback = Rollback(skip_data=["loader"], metric="loss")
    with ray_train.checkpointer(job.state, schedule=Schedule(every_steps=10), rollback=rollback) as ckpt:
        step = job.train(ckpt, ckpt.restore().step, 80, after_step=together)
        ckpt.save(step)
