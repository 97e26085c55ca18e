"""`ckpt-service import`"""

from collections.abc import Callable
from dataclasses import asdict

import click

from ckpt_service.cli.output import byte_bar, json_option, print_result
from ckpt_service.cli.source_options import source_options
from ckpt_service.report.words import size
from ckpt_service.source import Source
from ckpt_service.storage.stores import Location


@click.command("import")
@click.argument("url")
@click.argument("source")
@click.option("--start-step", type=click.IntRange(0), help="The step to give it, in place of the one that it names.")
@source_options
@json_option
def import_(url: str, source: str, start_step: int | None, make_source: Callable[..., Source], as_json: bool) -> None:
    """Convert another tool's checkpoint, SOURCE, into the first checkpoint of a new run at URL."""
    from ckpt_service.interop.convert.importing import import_into
    from ckpt_service.interop.opening import with_saved

    location = Location.of(url)
    with byte_bar("importing") as show:
        info = with_saved(
            make_source(source, start_step=start_step),
            None,
            lambda saved, found: import_into(location, saved, found, show),
        )
    print_result(as_json, asdict(info), f"step {info.step} is at {info.path}  {size(info.nbytes)}")
