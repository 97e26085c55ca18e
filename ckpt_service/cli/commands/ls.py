"""`ckpt-service ls`"""

import itertools
import time
from collections.abc import Mapping
from dataclasses import asdict

import click

from ckpt_service.cli.output import format_metrics, json_option, print_json, print_table
from ckpt_service.report.words import pinned, printable, size, standing
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import RUN_FOLDER, Attempt, Run
from ckpt_service.storage.run.ancestry import Ancestry
from ckpt_service.storage.run.listing import listed
from ckpt_service.storage.stores import Location
from ckpt_service.url_secrets import without_secrets

_IF_ANY = ("LINEAGE", "NEEDS", "PIN", "PROBLEM")


@click.command()
@click.argument("url")
@json_option
def ls(url: str, as_json: bool) -> None:
    """List a run's committed checkpoints, in the order saved.

    SIZE is what each one stores. An incremental one also NEEDS some bytes of its base. One that has diverged or is
    known to be damaged has a PROBLEM. After a rollback, LINEAGE says which were left behind, and where the run went on
    from. PIN says why one is pinned.
    """
    run = Run(Location.of(url).open())
    checkpoints = listed(run)
    if as_json:
        print_json([asdict(info) for info in checkpoints.values()])
    elif not checkpoints:
        click.echo(printable(f"no checkpoints in {without_secrets(url)}{_hint(url)}"), err=True)
    else:
        lineage = _lineage(run, checkpoints)
        rows = [_row(info, lineage[attempt]) for attempt, info in checkpoints.items()]
        columns = [name for name in rows[0] if name not in _IF_ANY or any(row[name] for row in rows)]
        print_table(columns, [[row[name] for name in columns] for row in rows])


def _hint(url: str) -> str:
    folder = Location.of(url).open()
    names = folder.names()
    if not names:
        return ": nothing is stored there"
    if RUN_FOLDER in names:
        return f". Try {folder.url_of(RUN_FOLDER)}"
    return ""


def _lineage(run: Run, checkpoints: Mapping[Attempt, CheckpointInfo]) -> dict[Attempt, str]:
    """Say where the order of the list is not that of training."""
    words: dict[Attempt, list[str]] = {attempt: [] for attempt in checkpoints}
    parents = Ancestry(run, checkpoints).parents
    for above, attempt in itertools.pairwise(checkpoints):
        if (parent := parents[attempt]) is None:
            words[attempt].append("follows none above")
        elif parent != above:
            words[attempt].append(f"follows step {parent.step}")
    left = [attempt for attempt, info in checkpoints.items() if info.left_behind]
    for attempt in left:
        words[attempt].append("left behind")
    if left and (current := checkpoints.keys() - left):
        words[max(current)].append("latest")
    return {attempt: ", ".join(found) for attempt, found in words.items()}


def _row(info: CheckpointInfo, lineage: str) -> dict[str, object]:
    needs = ""
    if info.base:
        needs = f"{size(info.base_bytes)} of {info.base.rpartition('/')[2]}"
    return {
        "STEP": info.step,
        "LINEAGE": lineage,
        "KIND": info.kind,
        "RANKS": info.world_size,
        "SIZE": size(info.nbytes),
        "NEEDS": needs,
        "SAVED": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(info.created_at)),
        "METRICS": format_metrics(info.metrics),
        "PATH": info.path,
        "PIN": pinned(info),
        "PROBLEM": standing(info),
    }
