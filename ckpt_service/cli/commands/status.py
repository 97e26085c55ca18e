"""`ckpt-service status`"""

import sys
import time
from contextlib import suppress
from dataclasses import asdict

import click

from ckpt_service.cli.commands.remote import client
from ckpt_service.cli.output import format_metrics, json_option, print_json, say
from ckpt_service.errors import CheckpointError, divergence, name_ranks_on
from ckpt_service.hang_lines import hang_lines
from ckpt_service.report.goodput import settle
from ckpt_service.report.words import counted, duration, moment, outcome, printable, size
from ckpt_service.results import Lag, RunStatus
from ckpt_service.storage.run import Run, Standings
from ckpt_service.storage.run.record import newest_record
from ckpt_service.storage.run.standing import latest_and_diverged
from ckpt_service.storage.stores import Location

_WATCH_S = 1.0
_STORAGE_S = 5.0
_LAGS_SHOWN = 8


@click.command()
@click.argument("url")
@click.option("--watch", is_flag=True, help="Show it each second, until the job ends.")
@json_option
def status(url: str, watch: bool, as_json: bool) -> None:
    """Show the live job on the run at URL: its step, workers, latest checkpoint, uploads and recoveries.

    It also shows the ranks that lag, and the stacks of a job that hangs.

    If no job can be reached, it shows how the last one ended, and exits with 1.
    """
    with client(url) as run:
        try:
            found = run.status()
        except CheckpointError:
            _show_last_job(url, as_json)
            raise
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
                return _show_last_job(url, as_json)


def _show_last_job(url: str, as_json: bool) -> None:
    """Show what storage knows. An operator need have no access to that."""
    with suppress(CheckpointError):
        run = Run(Location.of(url).open(_STORAGE_S))
        if (job := newest_record(run)) is None:
            return
        settle(job, None, time.time())
        latest, diverged = latest_and_diverged(Standings(run).back_to_good())
        if as_json:
            fields = {name: getattr(job, name) for name in ("epoch", "step", "ending", "cause", "seen_at", "commits")}
            state = {"url": run.folder.url, "state": "ended" if job.ending else "unreachable"}
            return print_json(
                state | fields | {"latest": latest and asdict(latest), "diverged": diverged and asdict(diverged)}
            )
        say(f"{'run':11} {run.folder.url}")
        say(f"{'last job':11} {outcome(job)}")
        say(f"{'last seen':11} {moment(job.seen_at)}")
        if latest:
            say(f"{'latest':11} step {latest.step}, at {latest.path}")
        else:
            say(f"{'latest':11} no good checkpoint")
        if diverged:
            say(f"{'diverged':11} {divergence(diverged.step, diverged.diverged)}")


def _lags(lagging: list[Lag]) -> list[str]:
    """Give a line for each of the first ranks, and one for the rest."""
    lines = [
        f"{name_ranks_on([lag.rank], [lag.host])}, at step {lag.step} for {duration(lag.seconds)}"
        for lag in lagging[:_LAGS_SHOWN]
    ]
    if rest := lagging[_LAGS_SHOWN:]:
        lines.append(f"and others, such as {name_ranks_on([lag.rank for lag in rest], [])}")
    return lines


def _rows(run: RunStatus) -> list[tuple[str, str]]:
    rows = [("run", run.url), ("state", f"{run.state}, at step {run.step} on {counted(run.world_size, 'worker')}")]
    rows += [("lagging", text) for text in _lags(run.lagging)]
    if run.hang:
        rows.append(("hang", f"for {duration(run.hang.seconds)}: {run.hang.cause}"))
        rows += [("", line) for line in hang_lines(run.hang)]
    if latest := run.latest:
        age = duration(max(0.0, time.time() - latest.created_at))
        rows.append(
            ("latest", f"step {latest.step}, {age} ago, {size(latest.nbytes)}  {format_metrics(latest.metrics)}")
        )
    else:
        rows.append(("latest", "no good checkpoint yet"))
    if run.diverged:
        rows.append(("diverged", divergence(run.diverged.step, run.diverged.diverged)))
    if run.snapshot_step is not None:
        rows.append(("in memory", f"step {run.snapshot_step}"))
    rows += [("uploading", f"step {u.step}, {size(u.done_bytes)} of {size(u.total_bytes)}") for u in run.uploads]
    counts = f"{run.commits} committed, {run.failed_saves} failed, {run.deferred_saves} deferred"
    rows.append(("saves", f"{counts}, {run.lost_s:.2f} s lost to them"))
    if run.store_unreachable_s:
        rows.append(("store", f"unreachable for {duration(run.store_unreachable_s)}"))
    if run.last_error:
        rows.append(("last error", run.last_error))
    rows.append(("recoveries", str(len(run.recoveries))))
    for item in run.recoveries[-3:]:
        how = f"from {item.tier or 'the start'} in {item.seconds:.1f} s"
        rows.append(("", f"at step {item.step} on {counted(item.world_size, 'worker')}, {how}: {item.cause:.100}"))
    return [(label, text.rstrip()) for label, text in rows]
