"""`ckpt-service copy`"""

from dataclasses import asdict

import click

from ckpt_service.cli.output import byte_bar, json_option, print_result
from ckpt_service.cli.source_options import our_folder, step_option
from ckpt_service.options import Step
from ckpt_service.report.words import size
from ckpt_service.results import CheckpointInfo
from ckpt_service.source import Source
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.copying import copy_checkpoint
from ckpt_service.storage.run.reading import read_checkpoint
from ckpt_service.storage.stores import Location


@click.command()
@click.argument("source")
@click.argument("destination")
@step_option
@json_option
def copy(source: str, destination: str, step: Step, as_json: bool) -> None:
    """Copy one checkpoint from the run or checkpoint SOURCE into the new folder DESTINATION, on any store.

    The copy stands alone, even if the checkpoint is incremental. Every byte is checked as it is read, and read back.
    After an interruption, run the same command again.
    """

    def copy_one(candidate: Candidate) -> CheckpointInfo:
        return copy_checkpoint(Checkpoint(our_folder(candidate)), Location.of(destination).open(), show)

    with byte_bar("copying") as show:
        info = read_checkpoint(Source(source), step, copy_one)
    print_result(as_json, asdict(info), f"step {info.step} is at {info.path}  {size(info.nbytes)}")
