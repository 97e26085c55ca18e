"""What a TorchTrainer's workers run."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchTrainer

from ckpt_service import Checkpointer, Rollback, Schedule, load, ray_train
from tests.support import zoo
from tests.support.counting import Counting, steps_in
from tests.support.troubled import Troubled
from tests.support.waiting import until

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


def validated_loop(config):
    """It is killed when two validations are pending, and Ray Train has not heard of a third checkpoint."""

    def is_reported():
        ckpt.step(2)
        return len(ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED)) == 2

    job = Counting()
    with ray_train.checkpointer(job.state, validation=lambda info: info.step != 4) as ckpt:
        for step in range(ckpt.restore().step + 1, 6):
            job.step()
            ckpt.save(step).wait()
            if step == 2:
                until(is_reported)
            if step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
    Path(config["folder"], "closed").touch()


def validate_after_the_job(checkpoint, folder):
    until(Path(folder, "closed").exists, 200)
    job = Counting()
    with Checkpointer(Path(folder, "empty"), job.state, init_from=checkpoint, read_only=True) as ckpt:
        (step,) = {ckpt.restore().step} | job.steps() | steps_in(load(checkpoint))
    Path(folder, f"validated {step:.0f}").touch()
    return {"error": abs(step - 2)}


def saving_loop():
    job = Counting(dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    with ray_train.checkpointer(job.state) as ckpt:
        for step in (1, 2):
            job.step()
            ckpt.save(step)


def validate_in_a_trainer(checkpoint, folder):
    def score():
        job = Counting()
        with ray_train.checkpointer(job.state, init_from=checkpoint, read_only=True) as ckpt:
            (step,) = {ckpt.restore(only=["model"]).step, *job.model.weight.flatten().tolist()}
        return {"error": step}

    config = ray.train.RunConfig(name="validating", storage_path=folder)
    return TorchTrainer(score, run_config=config).fit().return_value
