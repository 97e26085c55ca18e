"""`ckpt-service restore`"""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import cast

import click

from ckpt_service.cli.commands.remote import client, timeout_option
from ckpt_service.cli.output import json_option, print_result
from ckpt_service.cli.source_options import source_options, step_option
from ckpt_service.errors import CheckpointError, NoJobError, abbreviate
from ckpt_service.options import Step, data_keys
from ckpt_service.protocol.coordinator.reporting.recorder import WRITE_EVERY_S
from ckpt_service.report.words import printable
from ckpt_service.results import Restored
from ckpt_service.source import Source
from ckpt_service.storage.run import Attempt, Run
from ckpt_service.storage.run.record import read_record
from ckpt_service.storage.run.rewinding import rewind
from ckpt_service.storage.stores import Location

# A live job writes its record several times in this long.
_LISTENING_S = 3 * WRITE_EVERY_S
# A record that is older than this is a dead job's, however the two hosts' clocks differ.
_STALE_S = 600.0


@click.command()
@click.argument("url")
@click.argument("source", required=False)
@step_option
@click.option(
    "--skip-data",
    multiple=True,
    metavar="KEY",
    help="Leave this state key where it is, such as a loader's, so that no batch is seen again. Can be repeated.",
)
@timeout_option
@source_options
@json_option
def restore(
    url: str,
    source: str | None,
    step: Step,
    skip_data: tuple[str, ...],
    timeout: float,
    make_source: Callable[..., Source],
    as_json: bool,
) -> None:
    """Take the run at URL back to one of its checkpoints. If it has no live job, the next one starts from there.

    A live job can also go to SOURCE. The options from --only on say how to read that.
    """
    chosen = make_source(source or url)
    other = None if chosen == Source(url) else chosen
    try:
        restored = client(url, timeout).restore(other, step=cast(int, step), skip_data=skip_data)
        text = f"restored step {restored.step} from {restored.source}"
    except NoJobError as error:
        if other:
            raise CheckpointError(f"{error}. Without one, only --step and --skip-data can be recorded") from None
        restored = _record(Location.of(url), step, data_keys(skip_data), error)
        text = f"the next job will go on from step {restored.step}, at {restored.source}"
    if not as_json:
        for note in restored.notes:
            click.echo(printable(note), err=True)
    print_result(as_json, asdict(restored), text)


def _record(location: Location, step: Step, skip_data: tuple[str, ...], unreached: NoJobError) -> Restored:
    run = Run(location.open())
    if _has_live_job(run):
        raise CheckpointError(f"{unreached}. But one is writing to it: run this on one of that job's hosts")
    info, skip = rewind(location, run, step, skip_data)
    notes = []
    if skip:
        place = "the last rollback"
        if isinstance(skip.place, Attempt):
            place = f"step {skip.place.step}"
        notes.append(f"not taken back, but left as at {place}: {abbreviate(skip.keys)}")
    return Restored(info.step, info.path, notes=notes)


def _has_live_job(run: Run) -> bool:
    """Tell by whether the last job's record still changes, since to take the run over would end that job's saves."""
    epoch = run.newest_epoch()
    job = read_record(run, epoch)
    if job is None or job.ending or time.time() > job.seen_at + _STALE_S:
        return False
    click.echo(f"the last job has recorded no end: waiting {_LISTENING_S:.0f} s to see that it is gone", err=True)
    time.sleep(_LISTENING_S)
    later = read_record(run, epoch) or job
    return run.newest_epoch() != epoch or (later.seen_at != job.seen_at and not later.ending)
