"""`ckpt-service diff`"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict

import click

from ckpt_service.cli.output import byte_bar, json_option, print_json, say
from ckpt_service.cli.source_options import parsed_step, source_options
from ckpt_service.errors import CheckpointError
from ckpt_service.report.words import counted, printable
from ckpt_service.source import Source
from ckpt_service.storage.run.reading import reading

_SHOWN = 200


class _Trouble(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("first")
@click.argument("second")
@click.option(
    "--first-step", metavar="N|best", help="The checkpoint to take if FIRST is a run. By default, its latest."
)
@click.option("--second-step", metavar="N|best", help="The same for SECOND.")
@source_options
@json_option
def diff(
    first: str,
    second: str,
    first_step: str | None,
    second_step: str | None,
    make_source: Callable[..., Source],
    as_json: bool,
) -> None:
    """Name the tensors and values that differ between two checkpoints or runs, and say by how much.

    They may have any layouts, and either may be another tool's. The step, the metrics and the random states are not
    compared. --only applies to both, and the options after it to SECOND.

    The exit status is 0 if nothing differs, 1 if something does, and 2 if they cannot be compared.
    """
    from ckpt_service.interop.convert.comparing import compare
    from ckpt_service.interop.opening import open_saved

    try:
        given = make_source(second)
        sides = []
        with ExitStack() as stack, byte_bar("comparing") as show:
            for source, step in ((Source(first, only=given.only), first_step), (given, second_step)):
                chosen = parsed_step(step)
                sides.append(open_saved(stack.enter_context(reading(source, chosen))))
            found = compare(sides[0], sides[1], given.only, show)
    except CheckpointError as error:
        raise _Trouble(printable(error)) from None
    if as_json:
        print_json({"checkpoints": [{"path": one.path, "step": one.step} for one in sides], **asdict(found)})
    else:
        for difference in found.differences[:_SHOWN]:
            if difference.how.startswith("only"):
                say(f"{difference.name} is {difference.how}")
            else:
                say(f"{difference.name} {difference.how}")
        for note in found.notes:
            say(note)
        summary = f"{counted(len(found.differences), 'difference')}; {found.compared:,} compared."
        if all(one.step for one in sides):  # a file may name none
            summary = f"Steps {sides[0].step} and {sides[1].step}: {summary}"
        if len(found.differences) > _SHOWN:
            summary += f" The first {_SHOWN} are shown, and --json has all."
        say(summary)
    raise click.exceptions.Exit(bool(found.differences))
