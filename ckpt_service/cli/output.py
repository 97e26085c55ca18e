"""Results go to stdout and progress to stderr. Text from users and checkpoints is never markup."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from ckpt_service.progress import OnProgress
from ckpt_service.report.words import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_LINE_EVERY_S = 10.0

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def say(text: object = "") -> None:
    click.echo(printable(text))


def print_json(value: Any) -> None:
    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        # JSON has no NaN, which a loss can be.
        if isinstance(item, float) and not math.isfinite(item):
            return str(item)
        return item

    click.echo(json.dumps(strict(value), indent=2))


def print_result(as_json: bool, value: Any, text: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(text.rstrip())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that paths can be copied."""
    lines = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def format_metrics(metrics: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:.4g}" for name, value in metrics.items())


def show_log() -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Looked up each time, because a progress bar replaces the stream.
            print(printable(record.getMessage()), file=sys.stderr)

    logger = logging.getLogger("ckpt_service")
    logger.handlers = [Handler()]
    logger.propagate = False


@contextmanager
def step_bar(first: int, last: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Gives a function to call with the step and its metrics. A log gets a line now and then, in place of the bar."""
    from rich.progress import MofNCompleteColumn, TextColumn

    with _bar(MofNCompleteColumn(), TextColumn("{task.fields[metrics]}", markup=False)) as bar:
        task = bar.add_task("training", total=last, completed=first, metrics="")
        printed_at = time.monotonic()

        def show(step: int, metrics: Mapping[str, float]) -> None:
            nonlocal printed_at
            text = printable(format_metrics(metrics))
            bar.update(task, completed=step, metrics=text)
            if bar.disable and time.monotonic() > printed_at + _LINE_EVERY_S:
                printed_at = time.monotonic()
                click.echo(f"step {step} of {last}  {text}".rstrip(), err=True)

        yield show


@contextmanager
def byte_bar(doing: str) -> Iterator[OnProgress]:
    from rich.progress import DownloadColumn, TransferSpeedColumn

    with _bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _bar(*columns: Any) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeRemainingColumn(),
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
