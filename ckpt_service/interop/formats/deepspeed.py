"""DeepSpeed ZeRO folders of stage 1, 2 or 3, read without DeepSpeed.

Each rank's optimizer file holds its share of flat fp32 master weights and moments. The model file has
the names and shapes that they are made of, the buffers, and the frozen parameters.
"""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ckpt_service.errors import CheckpointError, DamageError
from ckpt_service.format import Region, Shape, StoredPiece
from ckpt_service.format.envelope import parsing
from ckpt_service.interop.formats.files import File
from ckpt_service.interop.formats.lazy import Chunk, Contents, LazyTensor, Unbuilt
from ckpt_service.interop.formats.torch_file import read_torch_file
from ckpt_service.storage.stores import Folder, in_parallel

_RANK = re.compile(r"(?:^|_)pp_rank_(\d+)_")
# Entries of the model file that are DeepSpeed's own business, or that we take apart.
_INTERNAL = re.compile(
    r"module|optimizer|(frozen_)?param_\w+|shared_params|buffer_names|sparse_\w+|ds_\w+|\w+_world_size"
)

# Where one rank's share of a parameter is: the rank, the start in its flat tensor, and the count.
Share = tuple[int, int, int]


def is_deepspeed(names: Sequence[str]) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names)


def read_deepspeed(folder: Folder, names: Sequence[str]) -> Contents:
    if any(re.search(r"mp_rank_0*[1-9]|^layer_|^expp_", name) for name in names):
        raise CheckpointError(f"{folder.url} uses DeepSpeed's tensor, pipeline or expert parallelism: not supported")
    models, shards = (_read_ranks(folder, names, ending) for ending in ("_model_states.pt", "_optim_states.pt"))
    if not models:
        raise DamageError(f"{folder.url} lacks its model file, mp_rank_00_model_states.pt")
    with parsing(folder.url):
        rest = {key: item for key, item in models[0].items() if item is not None and not _INTERNAL.fullmatch(key)}
        if not shards and models[0].get("param_shapes") is None:
            without_zero = {"model": models[0]["module"], "optimizer": models[0]["optimizer"]}
            return Contents(without_zero | rest, "DeepSpeed", keeps_order=True)
        if not shards:
            raise DamageError(f"{folder.url} lacks its optimizer files, which hold the true weights")
        ranks = [shard["optimizer_state_dict"] for shard in shards]
        # With bf16 and gradients accumulated in fp32, stage 1 has another optimizer, which names no stage.
        stage = _number(ranks[0].get("zero_stage", 1))
        count = ranks[0]["partition_count"]
        if isinstance(count, list):
            count = max(count)
        if len(ranks) != count or (stage == 3 and len(models) != count):
            raise DamageError(f"{folder.url} was saved by {count} ranks, and the files of some are missing")
        model, optimizer = _assemble(folder, stage, models, ranks)
        return Contents({"model": model, "optimizer": optimizer} | rest, f"DeepSpeed ZeRO stage {stage}")


def _read_ranks(folder: Folder, names: Sequence[str], ending: str) -> list[Any]:
    def rank(name: str) -> int:
        if match := _RANK.search(name):
            return int(match[1])
        return 0

    files = sorted((name for name in names if name.endswith(ending)), key=rank)
    return in_parallel(lambda name: read_torch_file(File.at(folder / name)), files)


def _number(value: Any) -> int:
    if isinstance(value, Unbuilt):
        return int(value.args[-1])
    return int(value)


def _assemble(folder: Folder, stage: int, models: list[Any], ranks: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    first = models[0]
    if stage == 3:
        masters = [rank["fp32_flat_groups"] for rank in ranks]
        inner = [rank["optimizer_state_dict"] for rank in ranks]
    else:
        masters = [rank["single_partition_of_fp32_groups"] for rank in ranks]
        inner = [rank["base_optimizer_state"] for rank in ranks]
    if not isinstance(inner[0], dict):
        raise CheckpointError(f"{folder.url} was saved with DeepSpeed's elastic_checkpoint, which is not supported")
    if len(masters[0]) != len(first["param_shapes"]):
        raise ValueError("its flat groups do not match its parameters")
    weights = {}
    states = {}
    names_of = []
    groups = inner[0]["param_groups"]
    for number, shapes in enumerate(first["param_shapes"]):
        flats = [master[number] for master in masters]
        state = dict(inner[0]["state"].get(number, {}))
        # Some fused optimizers count in the group. FusedAdam counts in the state, and leaves the group's at 0.
        for group in groups:
            if state and "step" in group and number in group["params"]:
                state.setdefault("step", group["step"])
        names_of.append(list(shapes))
        if stage == 3:
            shares = _interleaved(shapes, flats)
        else:
            shares = _concatenated(shapes, flats, ranks, number)
        for name, held in shares:
            shape = tuple(shapes[name])
            weights[name] = _gather(shape, held, flats)
            states[name] = dict(state)
            for field, item in state.items():
                if isinstance(item, LazyTensor) and field != "step":
                    states[name][field] = _gather(shape, held, [rank["state"][number][field] for rank in inner])
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        parts = [model["frozen_param_fragments"][name] for model in models]
        if stage == 3:
            weights[name] = _gather(tuple(shape), next(_interleaved({name: shape}, parts))[1], parts)
        else:
            weights[name] = parts[0]
    weights |= {
        name: weights[source] for name, source in (first.get("shared_params") or {}).items() if source in weights
    }
    # In stage 3 the model file's own parameters are empty.
    kept = {
        name: item
        for name, item in first["module"].items()
        if stage < 3 or name in weights or name in first["buffer_names"]
    }
    named = [{**group, "params": [name for number in group["params"] for name in names_of[number]]} for group in groups]
    for group in named:
        group.pop("step", None)
    return kept | weights, {"state": states, "param_groups": named}


def _concatenated(
    shapes: dict[str, Shape], flats: list[LazyTensor], ranks: list[Any], group: int
) -> Iterator[tuple[str, list[Share]]]:
    """Stages 1 and 2 lay a group's parameters end to end, and cut the whole."""
    rank = 0
    used = 0
    for name, shape in shapes.items():
        shares = []
        left = math.prod(shape)
        while left:
            count = min(left, flats[rank].numel - used)
            if count:
                shares.append((rank, used, count))
                _check_against_record(ranks[rank], group, name, used, count)
            left -= count
            used += count
            if left:
                rank += 1
                used = 0
        yield name, shares
    if sum(flat.numel for flat in flats[rank:]) - used >= 2 * len(flats):
        raise ValueError(f"group {group} has more elements than its parameters, so it has gaps that we cannot place")


def _check_against_record(rank: dict[str, Any], group: int, name: str, start: int, count: int) -> None:
    recorded = (rank.get("param_slice_mappings") or {group: {}})[group].get(name)
    if recorded is not None and (recorded.state["start"], recorded.state["numel"]) != (start, count):
        raise ValueError(f"{name} is not where its group's order puts it; alignment padding is not supported")


def _interleaved(shapes: dict[str, Shape], flats: list[LazyTensor]) -> Iterator[tuple[str, list[Share]]]:
    """Stage 3 gives each rank an equal, padded share of every parameter."""
    start = 0
    for name, shape in shapes.items():
        numel = math.prod(shape)
        each = -(-numel // len(flats))
        yield name, [(rank, start, min(each, numel - rank * each)) for rank in range(len(flats)) if rank * each < numel]
        start += each
    if any(flat.numel != start for flat in flats):
        raise ValueError("a flat group has other elements than its parameters")


def _gather(shape: Shape, shares: list[Share], flats: list[LazyTensor]) -> LazyTensor:
    def find(region: Region, flat: LazyTensor, start: int) -> StoredPiece:
        whole = flat.chunks[0].find()
        return StoredPiece(region, whole.stream, whole.offset + start * flat.dtype.itemsize)

    chunks = []
    done = 0
    for rank, start, count in shares:
        if len(flats[rank].shape) != 1 or start + count > flats[rank].numel or flats[rank].dtype != flats[0].dtype:
            raise ValueError("a rank's optimizer state does not fit its parameters")
        region = Region.span(done, count)
        chunks.append(Chunk(region, functools.partial(find, region, flats[rank], start)))
        done += count
    return LazyTensor(flats[0].dtype, shape, chunks, identity=object())
