"""FSDP1's flat parameters as named pieces, with no collective. Touches FSDP1's private attributes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from ckpt_service.errors import CheckpointError
from ckpt_service.format.regions import Region, dense_strides, memory_order
from ckpt_service.state.pieces import Shard
from ckpt_service.state.sharding.dtensor import plain

Wrapper = FullyShardedDataParallel


class Flattened(NamedTuple):
    """An original parameter. `owner` is the tensor that an optimizer lists for it."""

    shard: Shard
    owner: Tensor
    offset: int | None  # of the shard among the owner's elements; None if the owner has its original shape


def parameters(unit: Any) -> Iterator[tuple[nn.Module, str, Flattened]]:
    """Each parameter of a unit with the module and attribute that it had. Ties give one object twice."""
    handle = unit._handle
    if handle is None:
        return
    flat = handle.flat_param
    local = plain(local_shard(flat), (flat._fqns[0],))
    replicas = dist.get_world_size()
    if handle.uses_sharded_strategy:
        replicas = -(-replicas // handle.world_size)
    found = {}
    for at, (attribute, module, _) in enumerate(flat._param_infos):
        if flat._param_extensions[at] is not None:
            raise CheckpointError(
                f"{flat._fqns[at]} is a DTensor inside FSDP1, which is not supported: use fully_shard (FSDP2) "
                "with tensor parallelism"
            )
        shape = tuple(flat._shapes[at])
        held = flat._shard_param_infos[at]
        order = memory_order(shape, flat._strides[at])
        if held.in_shard:
            start = held.intra_param_start_idx
            offset = held.offset_in_shard
            count = held.numel_in_shard
        else:
            start = 0
            offset = 0
            count = 0
        shard = Shard(shape, Region.span(start, count, order), local[offset : offset + count], replicas, flat)
        if flat._params is None:
            item = Flattened(shard, flat, offset)
        elif handle.uses_sharded_strategy:
            item = Flattened(shard, flat._params[at], 0)
        else:
            whole = shard.tensor.as_strided(shape, dense_strides(shape, order))
            item = Flattened(Shard(shape, Region.whole(shape), whole, replicas, flat), flat._params[at], None)
        found[id(module), attribute] = item
        yield module, attribute, item
    for attribute, module, _, first_attribute, first_module, _ in flat._shared_param_infos:
        yield module, attribute, found[id(first_module), first_attribute]


def flat_parameter(module: nn.Module) -> Tensor | None:
    if not isinstance(module, Wrapper) or module._handle is None:
        return None
    return module._handle.flat_param


def flat_parameters(modules: list[nn.Module]) -> list[Tensor]:
    has_units = any(issubclass(kind, Wrapper) for kind in set(map(type, modules)))
    if not has_units:
        return []
    return [flat for flat in map(flat_parameter, modules) if flat is not None]


def local_shard(tensor: Tensor) -> Tensor:
    """Give a flat parameter's shard. After a forward pass the parameter itself may be the gathered whole."""
    if type(tensor) is not nn.Parameter:
        return tensor
    return vars(tensor).get("_local_shard", tensor)


def is_flattened(tensor: Tensor) -> bool:
    """Whether `tensor` is a flat parameter, or a view that a unit has put in a module."""
    return getattr(tensor, "_fsdp_flattened", False)


def is_flat_parameter(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_flat_param", False)


def has_lost_parameters(module: nn.Module) -> bool:
    """Whether a unit without use_orig_params manages it, so that it lists no parameters of its own."""
    return vars(module).get("_fsdp_use_orig_params") is False


def reshard(unit: Any) -> None:
    """Drop the gathered copy that a forward pass leaves, which the next one would use again."""
    handle = unit._handle
    if handle is not None and hasattr(handle.flat_param, "_local_shard"):
        handle.reshard(handle.uses_sharded_strategy)
        handle._prefetched = False


def gradient_slots(unit: Any) -> Iterator[tuple[Any, str]]:
    """The objects and attributes in which a unit accumulates gradients."""
    if (flat := flat_parameter(unit)) is not None:
        yield from ((flat, "grad"), (flat, "_saved_grad_shard"))
