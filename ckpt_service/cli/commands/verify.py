"""`ckpt-service verify`"""

import functools
from contextlib import suppress
from typing import NamedTuple

import click

from ckpt_service.cli.output import byte_bar, json_option, print_json, say
from ckpt_service.cli.source_options import checkpoint_at, step_option
from ckpt_service.errors import DamageError, abbreviate
from ckpt_service.format import MANIFEST
from ckpt_service.format.index import INDEX
from ckpt_service.options import Step
from ckpt_service.progress import Tally
from ckpt_service.report.words import printable
from ckpt_service.storage.run import Attempt, Run, Standings, read_manifest, verify as verifying
from ckpt_service.storage.run.holds import is_gone
from ckpt_service.storage.run.standing import standing_of
from ckpt_service.storage.stores import Folder, Location

_SETTLING_S = 2.0


class _Result(NamedTuple):
    path: str
    damage: list[verifying.Damage]
    diverged: list[str]


@click.command()
@click.argument("url")
@functools.partial(step_option, default="all of the run's checkpoints")
@click.option("--structure-only", is_flag=True, help="Check the metadata and the sizes of objects, and read no data.")
@json_option
def verify(url: str, step: Step, structure_only: bool, as_json: bool) -> None:
    """Check every byte of the checkpoint or run at URL, and note in the run which checkpoints are damaged.

    It exits with 1 if any is damaged, or if the latest or the chosen one has diverged.
    """
    run = Run(Location.of(url).open())
    attempts = run.attempts() if step is None else []
    folders = [run.folder_of(attempt) for attempt in attempts if run.is_committed(attempt)]
    unfinished = [folder for attempt in attempts if (folder := run.folder_of(attempt)) not in folders]
    in_run = []
    if step is None:
        in_run = verifying.verify_run(run, _SETTLING_S)
    is_whole_run = bool(folders or in_run or unfinished)
    if not is_whole_run:
        folders = [checkpoint_at(url, step)]
    with byte_bar("verifying") as show:
        tally = Tally(_nbytes(folders), show)
        checked = verifying.Checked()
        damage = [verifying.verify_and_mark(folder, not structure_only, tally.add, checked) for folder in folders]
    results = [
        _Result(folder.url, found, _diverged_in(folder))
        for folder, found in zip(folders, damage, strict=True)
        if not (found and is_gone(folder))  # a live job has removed it meanwhile
    ]
    if in_run:
        results.append(_Result(run.folder.url, in_run, []))
    if as_json:
        print_json([result._asdict() | {"damage": [item._asdict() for item in result.damage]} for result in results])
    else:
        for result in results:
            _print(result)
    for folder in unfinished:
        if INDEX in folder.names() and MANIFEST not in folder.names():
            note = f"{folder.url_of(MANIFEST)} is missing: that save is unfinished, or was deleted. See prune"
            click.echo(printable(note), err=True)
    whole_run = run if is_whole_run else None
    if any(result.damage for result in results) or _ends_diverged(whole_run, results):
        raise click.exceptions.Exit(1)


def _diverged_in(folder: Folder) -> list[str]:
    info = standing_of(folder)
    if not info:
        return []
    return info.diverged


def _print(result: _Result) -> None:
    if result.damage:
        verdict = "DAMAGED"
    elif result.diverged:
        verdict = "DIVERGED"
    else:
        verdict = "ok"
    say(f"{verdict:7}  {result.path}")
    for problem, tensors in result.damage:
        if tensors:
            say(f"  {problem}; it holds {abbreviate(tensors, 20)}")
        else:
            say(f"  {problem}")
    if result.diverged:
        say(f"  it has NaN or an infinity in {', '.join(result.diverged)}")


def _ends_diverged(run: Run | None, results: list[_Result]) -> bool:
    """One that a run has got over, and keeps for the post-mortem, does not count."""
    if not any(result.diverged for result in results):
        return False
    return run is None or any(info.diverged for info in Standings(run).back_to_good())


def _nbytes(folders: list[Folder]) -> int:
    """Count about how much there is to read. A base is read once."""
    sizes: dict[Attempt, int] = {}
    for folder in folders:
        with suppress(DamageError):
            manifest = read_manifest(folder)
            sizes[manifest.attempt] = manifest.nbytes
            if manifest.base:
                sizes.setdefault(manifest.base.attempt, manifest.base.nbytes)
    return sum(sizes.values())
