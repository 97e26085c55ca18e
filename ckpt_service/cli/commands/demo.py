"""`ckpt-service demo`"""

import logging
import statistics
import tempfile
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

from ckpt_service.cli.commands.report import print_report
from ckpt_service.cli.output import say, step_bar
from ckpt_service.errors import CheckpointError
from ckpt_service.options import Rollback, Schedule
from ckpt_service.report.goodput import report_on
from ckpt_service.report.words import size
from ckpt_service.results import TrainResult
from ckpt_service.storage.run import Run, list_checkpoints
from ckpt_service.storage.stores import Location

if TYPE_CHECKING:
    from ckpt_service.actors.group.group import TrainerGroup

EVERY_STEPS = 10


@click.command()
@click.argument("url", required=False)
@click.option(
    "--steps",
    type=click.IntRange(2 * EVERY_STEPS),
    default=40,
    show_default=True,
    help="How many steps to train before the resume, and after it.",
)
def demo(url: str | None, steps: int) -> None:
    """Train a small transformer on two CPU workers, resume it on three, poison a batch, and kill a worker.

    It needs no download, and uses a temporary folder unless given the URL of a new run.
    """
    if url and list_checkpoints(url):
        raise CheckpointError(f"{url} already has checkpoints: give the demo a new URL")
    from ckpt_service.actors.runtime.cluster import RayConnection
    from ckpt_service.actors.runtime.discovery import running_address
    from ckpt_service.actors.runtime.internals import stop_relaying_logs

    with ExitStack() as stack:
        url = url or stack.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-service-demo-"))
        stack.callback(RayConnection(running_address()).release)  # one cluster for both groups
        # The kill is meant, and the demo tells of it in its own words.
        stop_relaying_logs()
        logging.getLogger("ckpt_service").setLevel(logging.ERROR)
        say(f"Training a byte-level transformer on the Python language reference with FSDP2, in {url}")
        _resume(url, 2 * steps, _begin(url, steps))
        checkpoints = list_checkpoints(url)
        listed = ", ".join(str(info.step) for info in checkpoints)
        say()
        say(f"{len(checkpoints)} checkpoints of {size(checkpoints[-1].nbytes)} were committed, at steps {listed}")
        say()
        print_report(report_on(Run(Location.of(url).open()), time.time()))


def _begin(url: str, until_step: int) -> tuple[int, str]:
    """Train the first part, and return the digest of the state at its end."""
    with _group(url, 2, 2, Schedule(EVERY_STEPS)) as group:
        _train(group, url, 0, until_step)
        pauses = [pause for step, pause in group.call("pauses")[0].items() if step % EVERY_STEPS == 0]
        say(f"  each save paused rank 0's loop for {1000 * statistics.median(pauses):.1f} ms (median of {len(pauses)})")
        return group.call("digest")[0]


def _resume(url: str, until_step: int, saved: tuple[int, str]) -> None:
    rollback = Rollback(skip_data=["sampler"], metric="loss")
    with _group(url, 2, 3, Schedule(EVERY_STEPS, memory_every_steps=1), rollback) as group:
        first = group.restored.step
        count, digest = group.call("digest")[0]
        if (count, digest) != saved:
            raise CheckpointError(f"the restored state has the digest {digest}, but the saved one had {saved[1]}")
        say(f"  resumed at step {first}: all {count} weight and optimizer tensors are bit-identical ({digest})")
        began = time.perf_counter()
        group.restore()
        say(f"  restoring and resharding takes {time.perf_counter() - began:.2f} s")
        _poison_a_batch(group, url, first)
        _kill_a_worker(group, url, first + EVERY_STEPS, until_step)


def _poison_a_batch(group: "TrainerGroup", url: str, first: int) -> None:
    group.call("poison", EVERY_STEPS // 2)
    say(f"  the batch of step {first + EVERY_STEPS // 2} will turn the weights to NaN")
    _train(group, url, first, first + EVERY_STEPS)
    for left, back in group.call("rollbacks")[0]:
        say(f"  on the way it rolled back by itself from step {left} to step {back}, and skipped the batches between")


def _kill_a_worker(group: "TrainerGroup", url: str, first: int, until_step: int) -> None:
    doomed = first + EVERY_STEPS // 2
    group.call("doom", doomed)
    say(f"  rank 1 will be killed in step {doomed}")
    for item in _train(group, url, first, until_step).recoveries:
        say(
            f"  recovered at step {item.step} on {item.world_size} workers, from {item.tier}, "
            f"in {item.seconds:.1f} s; finished steps lost: {item.steps_lost}"
        )


def _group(
    url: str, minimum: int, workers: int, schedule: Schedule, rollback: Rollback | None = None
) -> "TrainerGroup":
    from ckpt_service.actors.group.group import TrainerGroup
    from ckpt_service.cli.commands.demo_task import DemoTask

    say()
    say(f"{workers} workers")
    return TrainerGroup(DemoTask, url, workers=(minimum, workers), use_gpu=False, schedule=schedule, rollback=rollback)


def _train(group: "TrainerGroup", url: str, first: int, until_step: int) -> TrainResult:
    with step_bar(first, until_step) as show:
        result = group.train(until_step, on_progress=show)
    losses = [f"{info.metrics['loss']:.2f}" for info in list_checkpoints(url) if info.step > first and info.is_good]
    say(f"  trained to step {result.step}; the loss at each save: {', '.join(losses)}")
    return result
