"""The `ckpt-service` command. Its subcommands import torch and Ray only when they run."""

from typing import Any

import click

from ckpt_service.cli.commands.copy import copy
from ckpt_service.cli.commands.demo import demo
from ckpt_service.cli.commands.diff import diff
from ckpt_service.cli.commands.export import export
from ckpt_service.cli.commands.import_ import import_
from ckpt_service.cli.commands.ls import ls
from ckpt_service.cli.commands.pin import pin, unpin
from ckpt_service.cli.commands.prune import prune
from ckpt_service.cli.commands.remote import save, stop
from ckpt_service.cli.commands.report import report
from ckpt_service.cli.commands.restore import restore
from ckpt_service.cli.commands.run import run
from ckpt_service.cli.commands.show import show
from ckpt_service.cli.commands.status import status
from ckpt_service.cli.commands.verify import verify
from ckpt_service.cli.output import show_log
from ckpt_service.errors import CheckpointError
from ckpt_service.report.words import printable

_OF_STORAGE = [ls, show, verify, diff, report, pin, unpin, prune, copy, import_, export]
_OF_JOBS = [run, demo, status, save, restore, stop]


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CheckpointError as error:
            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(130) from None


@click.group(
    cls=_Commands,
    commands=[*_OF_STORAGE, *_OF_JOBS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="ckpt-service")
def main() -> None:
    """Checkpoints for PyTorch that cost milliseconds and restore exactly, on any number of ranks.

    Exit status: 0 on success, 1 on failure, 2 for wrong usage, 130 after Ctrl-C.
    """
    show_log()
