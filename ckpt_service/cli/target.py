"""The checkpoints of ours that a command's URL and --step mean."""

import click

from ckpt_service.errors import CheckpointError
from ckpt_service.format.manifest import MANIFEST
from ckpt_service.options import Source
from ckpt_service.storage.choice import from_source
from ckpt_service.storage.location import Location
from ckpt_service.storage.store import Folder

step_option = click.option("--step", type=click.IntRange(0), help="By default, the run's latest checkpoint.")


def checkpoint_at(url: str, step: int | None) -> Folder:
    candidate = next(from_source(Location.of(url), Source(url), step))
    folder = candidate.location.open()
    if not candidate.is_ours and MANIFEST not in folder.names():
        raise CheckpointError(f"there is no checkpoint of ours at {folder.url}")
    return folder
