"""An engine's weights as named pieces, with no collective.

What it trains are *master* weights inside its optimizer, mostly flat partitions in fp32. The module's parameters are
*working* copies, which each step overwrites. So the masters are what is saved, and a restore fills both.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Region
from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.deepspeed.kinds import is_a
from ckpt_service.state.pieces import Shard


class Partition(NamedTuple):
    """What this rank has of one parameter."""

    shard: Shard
    owner: Tensor  # what the optimizer steps
    offset: int | None  # of the shard among the owner's elements; None if the owner has the parameter's shape
    working: Shard | None = None


def partitions(engine: Any) -> dict[int, Partition]:
    """Find them by the id of each parameter. One that is left out is a plain tensor, as it would be with no engine."""
    found = {}
    if engine.zero_optimization_partition_weights():
        found = {id(one): Partition(_own_part(one, one.ds_tensor, 0), one, 0) for one in engine.module.parameters()}
    wrapper = kinds.wrapper_of(engine)
    if is_a(wrapper, kinds.ZERO_3):
        found.update(_of_each_parameter(wrapper))
    elif is_a(wrapper, kinds.UNFUSED):
        found.update(_whole(wrapper))
    elif wrapper is not None:
        found.update(_of_each_group(wrapper))
    return found


def master_groups(engine: Any) -> list[list[Tensor]]:
    """List what each of the optimizer's groups trains. At stage 3 a group lists it only during a step."""
    wrapper = kinds.wrapper_of(engine)
    groups = kinds.stepper_of(engine).param_groups
    if not is_a(wrapper, kinds.ZERO_3):
        return [group["params"] for group in groups]
    found: list[list[Tensor]] = [[] for _ in groups]
    for number, master in enumerate(wrapper.fp32_partitioned_groups_flat):
        found[wrapper.sub_group_to_group_id[number]].append(master)
    return found


def sources(engine: Any, parameters: list[Tensor]) -> list[Tensor]:
    """List the tensors that pieces are views of, besides the module's own."""
    found = [one.ds_tensor for one in parameters if hasattr(one, "ds_tensor")]
    if kinds.has_masters(engine):
        found += [master for group in master_groups(engine) for master in group]
    return found


def _of_each_parameter(wrapper: Any) -> Iterator[tuple[int, Partition]]:
    """At stage 3 each rank has an equal part of each parameter, with padding at the end."""
    for parameters, master in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        offset = 0
        for parameter in parameters:
            shard = _own_part(parameter, master, offset)
            working = _own_part(parameter, parameter.ds_tensor, 0)
            if working.tensor.data_ptr() == shard.tensor.data_ptr():  # in fp32 they are one
                yield id(parameter), Partition(shard, master, offset)
            else:
                yield id(parameter), Partition(shard, master, offset, working)
            offset += parameter.ds_tensor.ds_numel


def _own_part(parameter: Any, holder: Tensor, offset: int) -> Shard:
    group = parameter.ds_process_group
    size = parameter.ds_tensor.ds_numel
    start = size * dist.get_rank(group)
    count = min(size, parameter.ds_numel - start)
    replicas = dist.get_world_size() // dist.get_world_size(group)
    return _span(tuple(parameter.ds_shape), start, count, holder, offset, replicas)


def _of_each_group(wrapper: Any) -> Iterator[tuple[int, Partition]]:
    """Below stage 3 a group's parameters are views of one flat tensor, and each rank has the masters of a stretch."""
    if is_a(wrapper, kinds.ZERO_1_AND_2):
        groups = wrapper.bit16_groups, wrapper.bit16_groups_flat, wrapper.single_partition_of_fp32_groups
    elif is_a(wrapper, kinds.ZERO_1_BF16):
        groups = wrapper.bf16_groups, wrapper.bf16_groups_flat, wrapper.fp32_groups_flat_partition
    else:
        groups = wrapper.fp16_groups, wrapper.fp16_groups_flat, wrapper.fp32_groups_flat
    for number, (parameters, flat, master) in enumerate(zip(*groups, strict=True)):
        first = 0
        replicas = dist.get_world_size()
        if not is_a(wrapper, kinds.FUSED):
            process_group = wrapper.real_dp_process_group[number]
            first = master.numel() * dist.get_rank(process_group)
            replicas //= dist.get_world_size(process_group)
        for parameter in parameters:
            at = _place_in(flat, parameter)
            low = max(at, first)
            high = min(at + parameter.numel(), first + master.numel())
            offset = min(low - first, master.numel())
            shard = _span(tuple(parameter.shape), low - at, high - low, master, offset, replicas)
            yield id(parameter), Partition(shard, master, offset, Shard.whole(parameter.detach()))


def _whole(wrapper: Any) -> Iterator[tuple[int, Partition]]:
    for parameters, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
        for parameter, master in zip(parameters, masters, strict=True):
            shard = Shard.whole(master.detach())._replace(source=master)
            yield id(parameter), Partition(shard, master, None, Shard.whole(parameter.detach()))


def _place_in(flat: Tensor, parameter: Tensor) -> int:
    if parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
        raise CheckpointError(
            f"a parameter of shape {tuple(parameter.shape)} has left the memory that its DeepSpeed engine gave it. "
            "Move or cast the model before deepspeed.initialize, and not after it"
        )
    return int(parameter.storage_offset() - flat.storage_offset())


def _span(shape: tuple[int, ...], start: int, count: int, holder: Tensor, offset: int, replicas: int) -> Shard:
    """Give `count` elements from `start` on, or none if that is not positive. They lie at `offset` in `holder`."""
    region = Region.span(0, 0)
    if count > 0:
        region = Region.span(start, count)
    return Shard(shape, region, holder.detach()[offset : offset + region.numel], replicas, holder)
