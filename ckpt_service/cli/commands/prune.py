"""`ckpt-service prune`"""

import click

from ckpt_service.cli.output import json_option, print_json, say
from ckpt_service.errors import CheckpointError
from ckpt_service.options import Keep
from ckpt_service.report.words import printable
from ckpt_service.storage.run import Run, pruning
from ckpt_service.storage.stores import Location


@click.command()
@click.argument("url")
@click.option("--keep-last", type=click.IntRange(1), metavar="N", help="Keep the latest N checkpoints.")
@click.option(
    "--keep-every-steps",
    type=click.IntRange(1),
    metavar="N",
    help="Keep the first checkpoint at or after each multiple of N steps.",
)
@click.option("--keep-best", type=click.IntRange(1), metavar="N", help="Keep the N checkpoints with the best --metric.")
@click.option("--metric", metavar="NAME", help="The metric for --keep-best.")
@click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    default="min",
    show_default=True,
    help="Whether its lowest or highest value is best.",
)
@click.option(
    "--abandoned-after",
    type=click.FloatRange(0),
    default=pruning.ABANDONED_S,
    show_default=True,
    metavar="SECONDS",
    help="The age at which an unfinished save of the newest job counts as abandoned.",
)
@click.option("--drop-branches", is_flag=True, help="Also remove every checkpoint that a restore has left behind.")
@click.option("--no-verify", is_flag=True, help="Do not read the last good checkpoint before removing others.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and change nothing.")
@json_option
def prune(
    url: str,
    keep_last: int | None,
    keep_every_steps: int | None,
    keep_best: int | None,
    metric: str | None,
    mode: str,
    abandoned_after: float,
    drop_branches: bool,
    no_verify: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove abandoned saves from the run at URL and, with any --keep option, the checkpoints that none keeps.

    It is safe beside a live job. It never removes the last good checkpoint, and reads all of that before it removes
    another. One that is damaged counts for no rule, and stays.
    """
    keep = Keep(keep_last, keep_every_steps, keep_best, metric, mode)
    run = Run(Location.of(url).open())
    if not (run.newest_epoch() or run.attempts()):
        raise CheckpointError(f"there is no run at {run.folder.url}")
    pruned = pruning.prune(run, keep, abandoned_after, dry_run, drop_branches, verifies=not no_verify)
    paths = {name: [run.folder_of(attempt).url for attempt in attempts] for name, attempts in vars(pruned).items()}
    reasons = dict(zip(paths["checkpoints"], pruned.checkpoints.values(), strict=True))
    if as_json:
        print_json({"dry_run": dry_run, **paths, "reasons": reasons})
        return
    verb = "would remove" if dry_run else "removed"
    for what, name in (("checkpoint", "checkpoints"), ("abandoned save", "abandoned")):
        for path in paths[name]:
            line = f"{verb} {what} {path}"
            if path in reasons:
                line += f": {reasons[path]}"
            say(line)
    for path in paths["unfinished"]:
        click.echo(printable(f"left {path}, which may be in progress; see --abandoned-after"), err=True)
    for path in paths["damaged"]:
        click.echo(printable(f"left {path}, which is damaged; see verify"), err=True)
    if not (pruned.checkpoints or pruned.abandoned):
        click.echo("nothing to remove", err=True)
