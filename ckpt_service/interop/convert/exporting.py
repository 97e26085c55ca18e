"""Writing a checkpoint out as a folder for Hugging Face's loaders, or as one torch.save file."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from ckpt_service.errors import CheckpointError, MissingError
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.interop.convert.adapter_files import has_adapter, plan_adapters
from ckpt_service.interop.convert.destination import Destination
from ckpt_service.interop.convert.weights import choose
from ckpt_service.interop.convert.whole_model import plan_model
from ckpt_service.progress import OnProgress
from ckpt_service.source import Source
from ckpt_service.storage.stores import Location
from ckpt_service.transfer.restore.whole import StateDictBuilder


@dataclass(frozen=True)
class FolderOptions:
    form: str | None  # "safetensors" or "peft". With None, a model that has adapters gives those.
    adapter: str | None
    dtype: torch.dtype | None
    shard_bytes: int


def export_folder(
    saved: Saved, to: Location, source: Source, options: FolderOptions, on_progress: OnProgress
) -> list[str]:
    """Write one model, or its adapters, into the folder `to`, and return the names of the files."""
    weights = choose(saved, source.only, options.dtype)
    folder = to.open()
    if options.form == "peft" or (options.form is None and has_adapter(weights)):
        planned = plan_adapters(weights, folder, options.adapter, source.rename)
    else:
        planned = plan_model(weights, folder, options.shard_bytes, bool(source.rename))
    return planned.write(weights.saved, folder, on_progress)


def export_torch(saved: Saved, to: Location, only: Collection[str] | None, on_progress: OnProgress) -> list[str]:
    """Write what `load` gives, and the step, to the file `to`. All of it must fit in memory."""
    place = to.open()
    try:
        exists = bool(place.names()) or place.store.size(place.path) >= 0
    except MissingError:
        exists = False
    if exists:
        raise CheckpointError(f"{to.url} already exists: give the path of a new file")
    loaded = {"step": saved.step} | StateDictBuilder(saved).load(chosen_keys(saved, only), on_progress)
    with Destination(place.parent) as destination, destination.create(place.name) as file:
        torch.save(loaded, file)
    return [place.name]
