"""`ckpt-service report`"""

import time
from dataclasses import asdict
from typing import Any, BinaryIO

import click

from ckpt_service.cli.output import json_option, print_json, print_table, say
from ckpt_service.hang_lines import hang_lines
from ckpt_service.report.goodput import PARTS, Report, report_on
from ckpt_service.report.page import page
from ckpt_service.report.words import accused, advised, counted, duration, hang_summary, moment, outcome
from ckpt_service.storage.run import Run
from ckpt_service.storage.stores import Location

_FAILURES_SHOWN = 5


@click.command()
@click.argument("url")
@click.option("--html", type=click.File("wb", atomic=True), help="Also write a page with a timeline to this file.")
@json_option
def report(url: str, html: BinaryIO | None, as_json: bool) -> None:
    """Show where the time of the run at URL went, over all its jobs, and advise how often to save.

    Goodput is the share of the wall time that went into steps which were kept.
    """
    found = report_on(Run(Location.of(url).open()), time.time())
    if html:
        html.write(page(found))
    if as_json:
        print_json(_plain(asdict(found) | {"jobs": found.jobs}))
    else:
        print_report(found)


def print_report(found: Report) -> None:
    jobs = counted(len(found.jobs), "job")
    saves = counted(sum(job.commits for job in found.jobs), "save")
    say(f"Goodput is {found.goodput:.1%} of {duration(found.wall_s)}, over {jobs} and {saves}.")
    say(f"The last job {outcome(found.jobs[-1])}")
    if found.parent:
        say(f"The run's parent is {found.parent}")
    say()
    rows = [
        (part, duration(seconds), f"{seconds / found.wall_s:.1%}", PARTS[part])
        for part, seconds in found.parts.items()
        if seconds
    ]
    print_table(("PART", "TIME", "SHARE", "WHAT IT IS"), rows)
    say()
    say(f"{counted(len(found.failures), 'failure')}, and {counted(found.repeated_steps, 'repeated step')}.")
    for failure in found.failures[-_FAILURES_SHOWN:]:
        say(f"  {moment(failure.at)}, after step {failure.step}: {failure.cause}")
    for suspect in found.suspect_hosts:
        say(accused(suspect))
    _print_hangs(found)
    for noun, events in (("rollback", found.rollbacks), ("damaged checkpoint", found.damaged)):
        if events:
            say(f"{counted(len(events), noun)}.")
        for event in events[-_FAILURES_SHOWN:]:
            say(f"  {moment(event.at)}: {event.cause}")
    if found.divergences:
        say(f"{counted(len(found.divergences), 'save')} diverged.")
    for save in found.divergences[-_FAILURES_SHOWN:]:
        say(f"  {moment(save.at)}: {save.cause}")
    if found.advice:
        say(advised(found.advice))


def _print_hangs(found: Report) -> None:
    """Give the stacks of the last real one."""
    if not found.hangs:
        return
    real = [hang for hang in found.hangs if not hang.has_passed]
    say(f"{counted(len(real), 'hang')}, and {counted(len(found.hangs) - len(real), 'false alarm')}.")
    for hang in found.hangs[-_FAILURES_SHOWN:]:
        say(f"  {moment(hang.at)}, {hang_summary(hang)}")
        if real and hang is real[-1]:
            for line in hang_lines(hang):
                say(f"    {line}")


def _plain(item: Any) -> Any:
    """Give records and named tuples as dicts."""
    if hasattr(item, "_asdict"):
        fields = item._asdict()
    elif hasattr(item, "__dataclass_fields__"):
        fields = vars(item)
    else:
        fields = item
    if isinstance(fields, dict):
        return {name: _plain(inner) for name, inner in fields.items()}
    if not isinstance(item, list):
        return item
    return list(map(_plain, item))
