"""`ckpt-service ls`"""

import time
from dataclasses import asdict

import click

from ckpt_service.cli.output import format_metrics, json_option, print_json, print_table, printable, size
from ckpt_service.storage.run import list_checkpoints


@click.command()
@click.argument("url")
@json_option
def ls(url: str, as_json: bool) -> None:
    """List a run's committed checkpoints, in the order saved."""
    checkpoints = list_checkpoints(url)
    if as_json:
        print_json([asdict(info) for info in checkpoints])
    elif not checkpoints:
        click.echo(f"no checkpoints in {printable(url)}", err=True)
    else:
        rows = [
            (
                info.step,
                info.kind,
                info.world_size,
                size(info.nbytes),
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(info.created_at)),
                format_metrics(info.metrics),
                info.path,
            )
            for info in checkpoints
        ]
        print_table(("STEP", "KIND", "RANKS", "SIZE", "SAVED", "METRICS", "PATH"), rows)
