"""Writing a checkpoint out as Hugging Face safetensors, or as one torch.save file."""

import json
import logging
from collections.abc import Collection, Mapping

import torch

from ckpt_service.errors import CheckpointError, MismatchError, MissingError, abbreviate
from ckpt_service.format import Entry, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.interop.convert import pretrained
from ckpt_service.interop.convert.destination import Destination
from ckpt_service.interop.convert.streaming import Wanted, aligned, stream
from ckpt_service.interop.formats.safetensors import encode_header
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.interop.matching.state_dicts import with_models
from ckpt_service.progress import OnProgress
from ckpt_service.state.modules.tensors import stored_names
from ckpt_service.state.pieces import dtype_name, dtype_named
from ckpt_service.storage.stores import Folder, Location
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

    A config and a tokenizer go beside it, if the checkpoint has them.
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
    documents = {name: data for name, data in pretrained.files_of(saved).items() if name not in present}
    if documents.pop(pretrained.ADAPTER_CONFIG, None):
        log.warning(
            "the model has an adapter, and its tensors have PEFT's names. For the adapter alone, use --format peft"
        )
    if pretrained.CONFIG not in (*present, *documents):
        log.warning(
            "the checkpoint has no model config: put the model's config.json beside the weights to use from_pretrained"
        )
    elif dtype and pretrained.CONFIG in documents:
        with parsing(saved.path):
            config = json.loads(documents[pretrained.CONFIG]) | {"dtype": dtype_name(dtype)}
        documents[pretrained.CONFIG] = pretrained.as_json(config)
    if count > 1:
        weight_map = {tensor.name[1]: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        documents[INDEX] = pretrained.as_json({"metadata": {"total_size": total}, "weight_map": weight_map})
    return _write(saved, folder, dict(zip(names, shards, strict=True)), {}, documents, on_progress)


def export_peft(
    saved: Saved, to: Location, only: Collection[str] | None, dtype: torch.dtype | None, on_progress: OnProgress
) -> list[str]:
    """Write the adapter of a PeftModel into the folder `to`, and return the names of the files."""
    saved = with_models(saved, only)
    tensors, documents = _model_tensors(saved, _model_key(saved, only), dtype), pretrained.files_of(saved)
    if pretrained.ADAPTER_CONFIG not in documents:
        raise MismatchError(
            f"{saved.path} has no config of an adapter. Put 'config': model.active_peft_config.to_dict() in the state"
        )
    with parsing(saved.path):
        config = dict(json.loads(documents[pretrained.ADAPTER_CONFIG]))
    names = pretrained.adapter_names([tensor.name[1] for tensor in tensors], config, saved.path)
    present = (folder := to.open()).names()
    if clashes := [name for name in present if name.startswith("adapter_")]:
        raise CheckpointError(f"{to.url} already has an adapter ({abbreviate(clashes, 3)}): export into another folder")
    unwanted = *present, pretrained.CONFIG, pretrained.GENERATION_CONFIG
    documents = {name: data for name, data in documents.items() if name not in unwanted}
    shards = {"adapter_model.safetensors": [tensor for tensor in tensors if tensor.name[1] in names]}
    return _write(saved, folder, shards, names, documents, on_progress)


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


def _write(
    saved: Saved,
    folder: Folder,
    shards: Mapping[str, list[Wanted]],
    renames: Mapping[str, str],
    documents: Mapping[str, bytes],
    on_progress: OnProgress,
) -> list[str]:
    done, total = 0, sum(tensor.nbytes for shard in shards.values() for tensor in shard)
    with Destination(folder) as destination:
        for name, shard in zip(shards, map(aligned, shards.values()), strict=True):
            with destination.create(name) as file:
                forms = {renames.get(one.name[1], one.name[1]): (one.dtype, one.shape) for one in shard}
                file.write(encode_header(forms))
                for data in stream(saved, shard):
                    file.write(data)
                    on_progress(done := done + len(data), total)
        for name, document in documents.items():
            with destination.create(name) as file:
                file.write(document)
    return [*shards, *documents]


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
    if differing := [format_name(name) for name in names if name in saved.unequal]:
        raise MismatchError(f"different on each rank that saved them, so with no whole value: {abbreviate(differing)}")
    if extra := [format_name(name) for name in names if name not in saved.tensors]:
        log.warning("left out, since safetensors holds only tensors: %s", abbreviate(extra))
    warn_of_lowest(saved, [key])
    tensors = [Wanted(name, dtype_named(info.dtype), info.shape) for name in names if (info := saved.tensors.get(name))]
    return [tensor._replace(dtype=dtype) if dtype and tensor.dtype.is_floating_point else tensor for tensor in tensors]
