"""The options that say which checkpoint a command means, and how to read it."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from ckpt_service.errors import CheckpointError
from ckpt_service.format import MANIFEST
from ckpt_service.options import Step, chosen_step
from ckpt_service.source import Source
from ckpt_service.storage.run import Candidate, from_source
from ckpt_service.storage.stores import Folder, Location


def step_option(command: Callable[..., None], default: str = "the run's latest checkpoint") -> Callable[..., None]:
    """Add the options that choose one of a run's checkpoints. The command gets `step`."""

    @click.option("--step", metavar="N|best", help=f"Take this step, or the best one. By default, {default}.")
    @click.option("--metric", metavar="NAME", help="The metric for --step best. By default, that of the job's Keep.")
    @click.option("--mode", type=click.Choice(["min", "max"]), help="Whether its lowest or highest value is best.")
    @functools.wraps(command)
    def wrapper(step: str | None, metric: str | None, mode: str | None, **others: Any) -> None:
        try:
            chosen = parsed_step(step, metric, mode)
        except CheckpointError as error:
            raise click.UsageError(str(error)) from None
        command(step=chosen, **others)

    return wrapper


def parsed_step(text: str | None, metric: str | None = None, mode: str | None = None) -> Step:
    """Read a step as it is typed: a number, "best" or nothing."""
    if text in (None, "best"):
        return chosen_step(text, metric, mode)
    return chosen_step(click.INT(text), metric, mode)


def checkpoint_at(url: str, step: Step) -> Folder:
    """Find a checkpoint to look at, good or not."""
    return our_folder(next(from_source(Location.of(url), Source(url), step)))


def our_folder(candidate: Candidate) -> Folder:
    folder = candidate.location.open()
    if not candidate.is_ours and MANIFEST not in folder.names():
        raise CheckpointError(f"there is no checkpoint of ours at {folder.url}")
    return folder


def pairs(_context: click.Context, _option: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    for item in items:
        if "=" not in item:
            raise click.BadParameter(f"{item!r} is not NAME=VALUE")
    return dict(item.split("=", 1) for item in items)


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `make_source`, which takes the path and any more options."""

    @click.option("--only", multiple=True, metavar="KEY", help="Take only this state key. Can be repeated.")
    @click.option(
        "--key",
        "keys",
        multiple=True,
        callback=pairs,
        metavar="KEY=PATH",
        help="The dotted path at which the source has the state key KEY.",
    )
    @click.option(
        "--rename", multiple=True, callback=pairs, metavar="OLD=NEW", help="Replace the start of tensor names."
    )
    @click.option(
        "--param-names",
        type=click.File("rb"),
        help="A file with the names of the saved optimizer's parameters in order, one to a line or as JSON.",
    )
    @click.option("--trust-pickle", is_flag=True, help="Let the file's code run, as torch.load would.")
    @functools.wraps(command)
    def wrapper(only: Any, keys: Any, rename: Any, param_names: Any, trust_pickle: bool, **others: Any) -> None:
        options: Any = {
            "only": only or None,
            "keys": keys or None,
            "rename": rename or None,
            "trust_pickle": trust_pickle,
        }
        names = None
        if param_names:
            names = _read_names(param_names.read(), param_names.name)
        command(make_source=functools.partial(Source, param_names=names, **options), **others)

    return wrapper


def _read_names(data: bytes, path: str) -> Any:
    try:
        text = data.decode(json.detect_encoding(data)).strip()
        if text.startswith(("[", "{")):
            return json.loads(text)
        return text.split()
    except ValueError as error:
        raise CheckpointError(f"cannot read the names in {path}: {error}") from None
