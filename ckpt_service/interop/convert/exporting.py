"""Writing a checkpoint out as Hugging Face safetensors, or as one torch.save file."""

import json
import logging
from collections.abc import Collection
from typing import Any

import torch

from ckpt_service.errors import CheckpointError, MismatchError, MissingError, abbreviate
from ckpt_service.format import Entry, format_name
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.interop.convert.destination import Destination
from ckpt_service.interop.convert.streaming import Wanted, aligned, stream
from ckpt_service.interop.formats.safetensors import encode_header
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.interop.matching.state_dicts import with_models
from ckpt_service.progress import OnProgress
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.pieces import dtype_name, dtype_named
from ckpt_service.storage.stores import Location
from ckpt_service.transfer.restore.whole import Loader, warn_of_lowest

log = logging.getLogger("ckpt_service")

INDEX = "model.safetensors.index.json"


def export_safetensors(
    saved: Saved,
    to: Location,
    only: Collection[str] | None,
    dtype: torch.dtype | None,
    shard_bytes: int,
    on_progress: OnProgress,
) -> list[str]:
    """Write one model into the folder `to`, and return the names of the files.

    Plain data under the key "config" that has a "model_type" becomes config.json.
    """
    saved = with_models(saved, only)
    tensors = _model_tensors(saved, _model_key(saved, only), dtype)
    shards: list[list[Wanted]] = [[]]
    filled = 0
    for tensor in tensors:
        if shards[-1] and filled + tensor.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.nbytes
    count, total = len(shards), sum(tensor.nbytes for tensor in tensors)
    names = (
        [f"model-{at:05d}-of-{count:05d}.safetensors" for at in range(1, count + 1)]
        if count > 1
        else ["model.safetensors"]
    )
    folder = to.open()
    present = folder.names()
    if clashes := [name for name in present if name.startswith("model") and ".safetensors" in name]:
        raise CheckpointError(f"{to.url} already has a model ({abbreviate(clashes, 3)}): export into another folder")
    documents: dict[str, Any] = {}
    if "config.json" not in present and (config := _config(saved, dtype)):
        documents["config.json"] = config
    if count > 1:
        weight_map = {tensor.name[1]: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        documents[INDEX] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    done = 0
    with Destination(folder) as destination:
        for name, shard in zip(names, map(aligned, shards), strict=True):
            with destination.create(name) as file:
                file.write(encode_header({tensor.name[1]: (tensor.dtype, tensor.shape) for tensor in shard}))
                for data in stream(saved, shard):
                    file.write(data)
                    on_progress(done := done + len(data), total)
        for name, document in documents.items():
            with destination.create(name) as file:
                file.write(json.dumps(document, indent=2, default=str).encode())
    return [*names, *documents]


def export_torch(saved: Saved, to: Location, only: Collection[str] | None, on_progress: OnProgress) -> list[str]:
    """Write what `load` gives, and the step, to the file `to`. All of it must fit in memory."""
    place = to.open()
    try:
        exists = bool(place.names()) or place.store.size(place.path) >= 0
    except MissingError:
        exists = False
    if exists:
        raise CheckpointError(f"{to.url} already exists: give the path of a new file")
    loaded = {"step": saved.step} | Loader(saved).load(chosen_keys(saved, only), on_progress)
    with Destination(place.parent) as destination, destination.create(place.name) as file:
        torch.save(loaded, file)
    return [place.name]


def _model_key(saved: Saved, only: Collection[str] | None) -> str:
    keys = saved.entries if saved.has_state_dicts and not isinstance(saved, Foreign) else chosen_keys(saved, only)
    models = [key for key in keys if saved.entries[key] is Entry.MODULE]
    if len(models) != 1 and "model" not in models:
        raise MismatchError(
            f"safetensors holds one model, and {saved.path} has {abbreviate(models) or 'none'}: choose with --only"
        )
    return "model" if "model" in models else models[0]


def _model_tensors(saved: Saved, key: str, dtype: torch.dtype | None) -> list[Wanted]:
    """List a model's tensors. A tied one is there once, under its first name, as the format requires."""
    names = [(key, name) for name in dict.fromkeys(stored_names(saved, key).values())]
    if differing := [format_name(name) for name in names if name in saved.diverged]:
        raise MismatchError(f"different on each rank that saved them, so with no whole value: {abbreviate(differing)}")
    if extra := [format_name(name) for name in names if name not in saved.tensors]:
        log.warning("left out, since safetensors holds only tensors: %s", abbreviate(extra))
    warn_of_lowest(saved, [key])
    tensors = [Wanted(name, dtype_named(info.dtype), info.shape) for name in names if (info := saved.tensors.get(name))]
    return [tensor._replace(dtype=dtype) if dtype and tensor.dtype.is_floating_point else tensor for tensor in tensors]


def _config(saved: Saved, dtype: torch.dtype | None) -> dict[str, Any] | None:
    config = Loader(saved).load(["config"])["config"] if saved.entries.get("config") is Entry.DATA else None
    if not isinstance(config, dict) or "model_type" not in config:
        log.warning(
            "the checkpoint has no model config: put the model's config.json beside the weights to use from_pretrained"
        )
        return None
    return config | ({"dtype": dtype_name(dtype)} if dtype else {})
