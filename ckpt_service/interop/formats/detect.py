"""Telling from its content what a file or folder is, and reading it with the right reader."""

import re
from collections.abc import Sequence
from typing import Any

from ckpt_service.errors import CheckpointError, DamageError, MissingError, abbreviate
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.formats import dcp, deepspeed, safetensors
from ckpt_service.interop.formats.files import File
from ckpt_service.interop.formats.lazy import Contents
from ckpt_service.interop.formats.rank_files import merge_ranks, rank_files, require_shards, require_whole
from ckpt_service.interop.formats.torch_file import is_torch_file, read_torch_file
from ckpt_service.storage.stores import Folder, in_parallel

# The files of Trainer, Accelerate and save_pretrained. Accelerate numbers all but the first of a kind.
# Under FSDP a part may be a DCP folder, or a file for each rank.
_PART = re.compile(
    r"(?:pytorch_|adapter_)?(?P<kind>model|optimizer|scheduler|scaler)(?P<fsdp>_fsdp)?(?:_0|(?P<number>_\d+))?"
    r"(?P<ending>\.(safetensors|bin|pt)(\.index\.json)?)?"
)
_STEP_FOLDER = re.compile(r"global_step_(\d{1,18})(/actor|/critic)?$")
_LONE = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|ckpt|pth\.tar|index\.json)")
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")


def read_foreign(place: Folder, trust_pickle: bool) -> Contents:
    names = place.names()
    if names:
        return _read_folder(place, names, trust_pickle)
    try:
        file = File.at(place)
    except MissingError:
        raise MissingError(f"there is no checkpoint at {place.url}") from None
    return _read_whole_file(file, trust_pickle)


def _read_whole_file(file: File, trust_pickle: bool) -> Contents:
    contents = _read_file(file, trust_pickle)
    require_whole(contents.tree, file.url)
    return contents


def _read_file(file: File, trust_pickle: bool, may_be_index: bool = True) -> Contents:
    head = file.head()
    if is_torch_file(head):
        return Contents(read_torch_file(file, trust_pickle), "torch.save", keeps_order=True)
    if safetensors.is_safetensors(head):
        return Contents(safetensors.read_safetensors(file), "safetensors")
    if may_be_index and head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        tree = safetensors.read_index(file, lambda shard: _read_file(shard, trust_pickle, False).tree)
        return Contents(tree, "sharded weights")
    raise DamageError(
        f"{file.url} is truncated, or is not a checkpoint: it starts with {head[:16]!r}, as neither a torch.save "
        "nor a safetensors file does"
    )


def _read_folder(folder: Folder, names: Sequence[str], trust_pickle: bool) -> Contents:
    if dcp.METADATA in names:
        contents = dcp.read_dcp(folder, trust_pickle)
        if "meta.pt" in names:  # Lightning keeps all but the model and the optimizers there
            rest = _read_file(File.at(folder / "meta.pt"), trust_pickle).tree
            if isinstance(rest, dict):
                contents.tree.update(rest | contents.tree)
        return contents
    if deepspeed.is_deepspeed(names):
        return deepspeed.read_deepspeed(folder, names)
    if shards := [File.at(folder / name) for name in names if safetensors.SHARD_FILE.fullmatch(name)]:
        return Contents(safetensors.read_shards(shards), "DCP's safetensors, with the shapes that its shards make up")
    if "actor" in names and "critic" not in names and _STEP_FOLDER.search(folder.url):
        return _read_folder(folder / "actor", (folder / "actor").names(), trust_pickle)
    by_rank = {}
    if "latest" not in names:
        by_rank = rank_files(folder.url, names)
    matches = [match for name in [*names, *by_rank] if (match := _PART.fullmatch(name))]
    matches = [match for match in matches if match["ending"] or match[0].endswith("_0") or match["number"]]
    # Where several are there, FSDP's has the model's own names. Safetensors sorts last, and wins over the rest.
    parts = {one["kind"] + (one["number"] or ""): one[0] for one in sorted(matches, key=lambda one: bool(one["fsdp"]))}
    if "latest" in names:
        contents = _read_latest(folder, names)
        parts = {key: name for key, name in parts.items() if key not in contents.tree}
    elif "model" in parts:
        contents = Contents({}, "Hugging Face")
    elif by_rank:
        return _read_rank_files(folder, by_rank, trust_pickle)
    else:
        return _read_lone_file(folder, names, trust_pickle)
    for key, name in parts.items():
        if name in by_rank:
            part = _read_rank_files(folder, {name: by_rank[name]}, trust_pickle)
        else:
            part = read_foreign(folder / name, trust_pickle)
        if part.has_string_keys and list(part.tree) == [key.partition("_")[0]]:
            (part.tree,) = part.tree.values()  # DCP's folder has it under its kind
        if list(parts) == ["model"] and name == "model.pt":
            return part  # a whole checkpoint, which happens to have this name
        contents.tree[key] = part.tree
        if key == "model" and part.keeps_order:
            contents.keeps_order = True
    for name in {"config.json", "adapter_config.json"}.intersection(names):
        if name == "config.json" or "config" not in contents.tree:
            contents.tree["config"] = File.at(folder / name).json()
    if "trainer_state.json" in names:
        progress: Any = File.at(folder / "trainer_state.json").json()
        contents.tree["trainer_state"] = progress
        if isinstance(progress, dict) and "global_step" in progress:
            contents.tree["global_step"] = progress["global_step"]
    return contents


def _read_rank_files(folder: Folder, groups: dict[str, list[str]], trust_pickle: bool) -> Contents:
    def read(name: str) -> Any:
        return _read_file(File.at(folder / name), trust_pickle).tree

    trees = {stem: in_parallel(read, files) for stem, files in groups.items()}
    with parsing(folder.url):
        merged = {stem: merge_ranks(found, folder.url) for stem, found in trees.items()}
    require_shards([list(ranks) for ranks in zip(*trees.values(), strict=True)], folder.url)
    if len(merged) == 1:
        tree = next(iter(merged.values()))
    else:
        tree = merged
    if isinstance(merged.get("extra_state"), dict):  # verl's has the scheduler
        tree = merged.pop("extra_state") | merged
    if len(merged) > 1 and (step := _STEP_FOLDER.search(folder.url)):
        tree["global_step"] = int(step[1])
    return Contents(tree, "a file for each rank, with rank 0's of all that is not sharded", keeps_order=True)


def _read_latest(folder: Folder, names: Sequence[str]) -> Contents:
    file = File.at(folder / "latest")
    tag = file.read(0, min(file.size, 1024)).decode("utf-8-sig", "replace").strip()
    if tag not in names:
        raise DamageError(f"{file.url} names the step {tag!r}, whose folder is missing")
    return deepspeed.read_deepspeed(folder / tag, (folder / tag).names())


def _read_lone_file(folder: Folder, names: Sequence[str], trust_pickle: bool) -> Contents:
    files = [name for name in names if _LONE.fullmatch(name) and not _SHARD.fullmatch(name)]
    if any(name.endswith(".distcp") for name in names):
        raise DamageError(
            f"{folder.url} has DCP shards but no {dcp.METADATA}: its save never finished, or a copy left it out"
        )
    if any(map(_SHARD.fullmatch, names)) and not any(name.endswith(".index.json") for name in files):
        raise DamageError(f"{folder.url} has the shards of a model, but their .index.json is missing")
    if len(files) == 1:
        return _read_whole_file(File.at(folder / files[0]), trust_pickle)
    if choices := files or [
        name for name in names if re.fullmatch(r"(checkpoint|step|epoch|global_step)[-_]?\d+|actor|critic", name)
    ]:
        raise CheckpointError(
            f"{folder.url} holds several checkpoints or files ({abbreviate(choices)}): give the path of one"
        )
    raise CheckpointError(f"{folder.url} is no checkpoint in any format that we read: it holds {abbreviate(names)}")
