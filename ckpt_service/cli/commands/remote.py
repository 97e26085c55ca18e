"""`ckpt-service save` and `stop`: requests to a live job."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckpt_service.cli.output import format_metrics, json_option, print_result
from ckpt_service.report.words import standing
from ckpt_service.results import CheckpointInfo

if TYPE_CHECKING:
    from ckpt_service.actors.service.client import RunClient

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the job.",
)


def client(url: str, timeout_s: float = 600) -> "RunClient":
    from ckpt_service.actors.service.client import RunClient

    return RunClient(url, timeout_s=timeout_s)


def _print_saved(doing: str, info: CheckpointInfo, as_json: bool) -> None:
    details = f"{format_metrics(info.metrics)}  {standing(info)}".strip()
    print_result(as_json, asdict(info), f"{doing} step {info.step}: {info.path}  {details}")


@click.command()
@click.argument("url")
@click.option(
    "--kind",
    type=click.Choice(["sharded", "local"]),
    help="The kind of checkpoint. By default it is that of the job's schedule.",
)
@timeout_option
@json_option
def save(url: str, kind: str | None, timeout: float, as_json: bool) -> None:
    """Have the live job on the run at URL save at its next step, and wait for the commit."""
    _print_saved("saved", client(url, timeout).save(kind=kind), as_json)


@click.command()
@click.argument("url")
@timeout_option
@json_option
def stop(url: str, timeout: float, as_json: bool) -> None:
    """Have the live job on the run at URL make a final save, and then stop."""
    _print_saved("stopped at", client(url, timeout).stop(), as_json)
