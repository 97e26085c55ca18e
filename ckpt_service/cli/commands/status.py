"""`ckpt-service status`"""

import sys
import time
from dataclasses import asdict

import click

from ckpt_service.cli.commands.remote import client
from ckpt_service.cli.output import counted, format_metrics, json_option, print_json, printable, say, size
from ckpt_service.errors import CheckpointError
from ckpt_service.results import RunStatus

_WATCH_S = 1.0


@click.command()
@click.argument("url")
@click.option("--watch", is_flag=True, help="Show it each second, until the job ends.")
@json_option
def status(url: str, watch: bool, as_json: bool) -> None:
    """Show the live job on the run at URL: its step, workers, latest checkpoint, uploads and recoveries."""
    with client(url) as run:
        found = run.status()
        while True:
            if as_json:
                print_json(asdict(found))
            else:
                if watch and sys.stdout.isatty():
                    click.clear()
                for label, text in _rows(found):
                    say(f"{label:11} {text}")
            if not watch:
                return
            time.sleep(_WATCH_S)
            try:
                found = run.status()
            except CheckpointError as error:
                click.echo(f"the job has ended: {printable(error)}", err=True)
                return


def _rows(run: RunStatus) -> list[tuple[str, str]]:
    rows = [("run", run.url), ("state", f"{run.state}, at step {run.step} on {counted(run.world_size, 'worker')}")]
    if latest := run.latest:
        age = _duration(max(0.0, time.time() - latest.created_at))
        rows.append(
            ("latest", f"step {latest.step}, {age} ago, {size(latest.nbytes)}  {format_metrics(latest.metrics)}")
        )
    else:
        rows.append(("latest", "no checkpoint yet"))
    if run.snapshot_step is not None:
        rows.append(("in memory", f"step {run.snapshot_step}"))
    rows += [("uploading", f"step {u.step}, {size(u.done_bytes)} of {size(u.total_bytes)}") for u in run.uploads]
    counts = f"{run.commits} committed, {run.failed_saves} failed, {run.deferred_saves} deferred"
    rows.append(("saves", f"{counts}, {run.lost_s:.2f} s lost to them"))
    if run.store_unreachable_s:
        rows.append(("store", f"unreachable for {_duration(run.store_unreachable_s)}"))
    if run.last_error:
        rows.append(("last error", run.last_error))
    rows.append(("recoveries", str(len(run.recoveries))))
    for item in run.recoveries[-3:]:
        how = f"from {item.tier or 'the start'} in {item.seconds:.1f} s"
        rows.append(("", f"at step {item.step} on {counted(item.world_size, 'worker')}, {how}: {item.cause:.100}"))
    return [(label, text.rstrip()) for label, text in rows]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
