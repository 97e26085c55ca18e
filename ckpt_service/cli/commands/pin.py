"""`ckpt-service pin` and `unpin`"""

from dataclasses import asdict
from typing import cast

import click

from ckpt_service.cli.output import json_option, print_json, print_result, say
from ckpt_service.cli.source_options import step_option
from ckpt_service.errors import CheckpointError
from ckpt_service.options import Step
from ckpt_service.storage.run import pinning


@click.command()
@click.argument("url")
@step_option
@click.option("--reason", metavar="TEXT", help="Why it is kept, for ls to show.")
@json_option
def pin(url: str, step: Step, reason: str | None, as_json: bool) -> None:
    """Keep a checkpoint of the run at URL and its base, whatever the rules say.

    It is safe beside a live job. URL may also be the path of the checkpoint.
    """
    info = pinning.pin(url, step=cast(int, step), reason=reason)
    print_result(as_json, asdict(info), f"pinned step {info.step}, at {info.path}")


@click.command()
@click.argument("url")
@step_option
@json_option
def unpin(url: str, step: Step, as_json: bool) -> None:
    """Leave a pinned checkpoint of the run at URL to the rules again.

    They may then delete it, at the job's next save or at the next prune.
    """
    paths = pinning.unpin(url, step=cast(int, step))
    if not paths:
        raise CheckpointError(f"that checkpoint is not pinned. The pinned steps are: {pinning.pinned_steps(url)}")
    if as_json:
        print_json({"unpinned": paths})
        return
    for path in paths:
        say(f"unpinned {path}")
