"""`ckpt-service ls`"""

import time
from dataclasses import asdict

import click

from ckpt_service.cli.output import format_metrics, json_option, print_json, print_table
from ckpt_service.report.words import printable, size, standing
from ckpt_service.results import CheckpointInfo
from ckpt_service.storage.run import RUN_FOLDER, list_checkpoints
from ckpt_service.storage.stores import Location
from ckpt_service.url_secrets import without_secrets


@click.command()
@click.argument("url")
@json_option
def ls(url: str, as_json: bool) -> None:
    """List a run's committed checkpoints, in the order saved.

    SIZE is what each one stores. An incremental one also NEEDS some bytes of its base. One that has diverged or is
    known to be damaged has a PROBLEM.
    """
    checkpoints = list_checkpoints(url)
    if as_json:
        print_json([asdict(info) for info in checkpoints])
    elif not checkpoints:
        click.echo(printable(f"no checkpoints in {without_secrets(url)}{_hint(url)}"), err=True)
    else:
        rows = [_row(info) for info in checkpoints]
        columns = [name for name in rows[0] if name not in ("NEEDS", "PROBLEM") or any(row[name] for row in rows)]
        print_table(columns, [[row[name] for name in columns] for row in rows])


def _hint(url: str) -> str:
    folder = Location.of(url).open()
    names = folder.names()
    if not names:
        return ": nothing is stored there"
    if RUN_FOLDER in names:
        return f". Try {folder.url_of(RUN_FOLDER)}"
    return ""


def _row(info: CheckpointInfo) -> dict[str, object]:
    needs = ""
    if info.base:
        needs = f"{size(info.base_bytes)} of {info.base.rpartition('/')[2]}"
    return {
        "STEP": info.step,
        "KIND": info.kind,
        "RANKS": info.world_size,
        "SIZE": size(info.nbytes),
        "NEEDS": needs,
        "SAVED": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(info.created_at)),
        "METRICS": format_metrics(info.metrics),
        "PATH": info.path,
        "PROBLEM": standing(info),
    }
