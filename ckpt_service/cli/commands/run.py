"""`ckpt-service run`"""

import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict

import click

from ckpt_service.cli.output import format_metrics, json_option, print_result, step_bar
from ckpt_service.cli.source_options import pairs, source_options
from ckpt_service.cli.tasks import find_task
from ckpt_service.options import Keep, Schedule
from ckpt_service.report.words import printable
from ckpt_service.source import Source


def _amounts(context: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str, float]:
    return {name: click.FLOAT(text, option, context) for name, text in pairs(context, option, items).items()}


def _workers(context: click.Context, option: click.Parameter, text: str) -> tuple[int, int]:
    minimum, _, maximum = text.partition(":")
    return click.INT(minimum, option, context), click.INT(maximum or minimum, option, context)


@click.command()
@click.argument("url")
@click.argument("task")
@click.option("--steps", type=click.IntRange(0), required=True, help="Train until this step.")
@click.option(
    "--workers",
    default="1",
    callback=_workers,
    metavar="N|MIN:MAX",
    show_default=True,
    help="The number of workers, or a range for as many as fit.",
)
@click.option("--every-steps", type=click.IntRange(1), help="Save at each multiple of this, and always at the end.")
@click.option("--every-s", type=click.FloatRange(0, min_open=True), help="Save this many seconds after the last save.")
@click.option(
    "--memory-every-steps", type=click.IntRange(1), help="Take a snapshot in memory at each multiple of this."
)
@click.option(
    "--spares", type=click.IntRange(0), default=0, help="How many more workers to keep started, to take over at once."
)
@click.option("--keep-last", type=click.IntRange(1), help="Delete all but this many checkpoints.")
@click.option(
    "--kind",
    type=click.Choice(["sharded", "local"]),
    default="sharded",
    show_default=True,
    help="Store each element once, or all that each rank holds.",
)
@click.option("--init-from", metavar="SOURCE", help="What a run with no checkpoints starts from.")
@click.option("--gpu/--no-gpu", "use_gpu", default=None, help="By default, GPUs are used if the cluster has any now.")
@click.option(
    "--resource",
    multiple=True,
    callback=_amounts,
    metavar="NAME=AMOUNT",
    help="A Ray resource that each worker takes. Can be repeated.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=pairs,
    metavar="NAME=VALUE",
    help="An argument of TASK. Can be repeated.",
)
@source_options
@json_option
def run(
    url: str,
    task: str,
    steps: int,
    workers: tuple[int, int],
    every_steps: int | None,
    every_s: float | None,
    memory_every_steps: int | None,
    spares: int,
    keep_last: int | None,
    kind: str,
    init_from: str | None,
    use_gpu: bool | None,
    resource: dict[str, float],
    settings: dict[str, str],
    make_source: Callable[..., Source],
    as_json: bool,
) -> None:
    """Train TASK (module:Name or file.py:Name) on Ray workers, resuming from the run at URL.

    The options from --only on say how to read --init-from.
    """
    make_task = find_task(task, settings)
    from ckpt_service.actors.group.group import TrainerGroup

    logging.getLogger("ckpt_service").setLevel(logging.INFO)

    results = sys.stdout
    with (
        redirect_stdout(sys.stderr),  # Ray relays what the workers print
        TrainerGroup(
            make_task,
            url,
            workers=workers,
            use_gpu=use_gpu,
            resources_per_worker=resource,
            spares=spares,
            schedule=Schedule(every_steps, every_s, memory_every_steps, kind),
            keep=Keep(keep_last),
            init_from=make_source(init_from) if init_from else None,
        ) as group,
    ):
        restored = group.restored
        if restored.source:
            start = f"resumed at step {restored.step} from {restored.source}"
        else:
            start = "started a new run"
        click.echo(printable(start), err=True)
        with step_bar(restored.step, steps) as show:
            result = group.train(steps, on_progress=show)
        with redirect_stdout(results):  # before closing, which delivers a signal that has stopped the group
            print_result(
                as_json,
                {**asdict(result), "restored": asdict(restored)},
                f"step {result.step} is at {result.checkpoint.path}  {format_metrics(result.metrics)}",
            )
