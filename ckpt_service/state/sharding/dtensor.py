"""Which part of a plain tensor, a DTensor or a ShardedTensor this rank holds. Touches DTensor's private attributes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard as ShardPlacement, empty
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parameter import is_lazy

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Region, Shape
from ckpt_service.format.layout import MAX_DIMS, Name, format_name
from ckpt_service.state.pieces import Shard

# The shape of a mesh, the names of its dimensions, and the dimension of the tensor that each one splits.
Spread = tuple[Shape, tuple[str, ...] | None, tuple[int | None, ...]]


class Locator:
    """Finds shards. It remembers regions, so use one for a single pass over the state."""

    def __init__(self) -> None:
        self._regions: dict[Any, tuple[Shape, Region, int]] = {}

    def shards(self, tensor: Tensor, name: Name) -> list[Shard]:
        """Find this rank's parts of a tensor. Only of one that `lists_shards` can it have several."""
        if not lists_shards(tensor):
            return [self.shard(tensor, name)]
        shape = tuple(tensor.size())
        nowhere = (0,) * len(shape)
        replicas = 1
        if dist.is_initialized():
            replicas = dist.get_world_size()
        found = [
            Shard(shape, Region(tuple(starts), tuple(local.shape)), plain(local, name), replicas)
            for starts, local in _listed_shards(tensor, name)
        ]
        return found or [Shard(shape, Region(nowhere, nowhere), torch.empty(nowhere, dtype=tensor.dtype), 1)]

    def shard(self, tensor: Tensor, name: Name, replicas: int | None = None) -> Shard:
        """Find this rank's part of a tensor. `replicas` is for a plain one that belongs to a sharded one."""
        if not isinstance(tensor, DTensor):
            local = plain(tensor, name)
            shape = tuple(local.shape)
            return Shard(shape, Region.whole(shape), local, replicas, tensor)
        spec = tensor._spec
        key = (id(spec.mesh), spec.placements, tensor.shape)
        found = self._regions.get(key)
        if found is None:
            found = _place(tensor, name)
            self._regions[key] = found
        shape, region, replicas = found
        local = tensor._local_tensor
        if type(local) is not Tensor:
            local = _wait(local)
        local = plain(local, name)
        if local.shape != region.sizes:
            if region.numel == 0 and local.numel() == 0:
                return Shard(shape, region, local.new_empty(region.sizes), replicas)
            raise CheckpointError(
                f"{format_name(name)} has the placements {spec.placements}, by which this rank should hold "
                f"{region.sizes} of {shape}, but it holds {tuple(local.shape)}. This layout is not supported"
            )
        return Shard(shape, region, local, replicas, tensor)


def lists_shards(tensor: Any) -> bool:
    """Whether it is a ShardedTensor, or a subclass that names its shards by DCP's protocol."""
    has_protocol = hasattr(type(tensor), "__create_chunk_list__") and not isinstance(tensor, DTensor)
    return has_protocol or isinstance(tensor, ShardedTensor)


def _listed_shards(tensor: Any, name: Name) -> list[tuple[Sequence[int], Tensor]]:
    if isinstance(tensor, ShardedTensor):
        return [(one.metadata.shard_offsets, one.tensor) for one in tensor.local_shards()]
    items = tensor.__create_write_items__(format_name(name), tensor)
    return [(item.tensor_data.chunk.offsets, tensor.__get_tensor_shard__(item.index)) for item in items]


def locals_and_layouts(tensors: list[Tensor]) -> tuple[list[Tensor], list[object]]:
    """What this rank holds of each, and something that is equal for tensors that are spread alike."""
    return (
        list(map(getattr, tensors, itertools.repeat("_local_tensor"), tensors)),
        list(map(getattr, tensors, itertools.repeat("_spec"), itertools.repeat(None))),
    )


def is_wrapper(tensor: Any) -> bool:
    """Whether it is a subclass that keeps its values in inner tensors, as torchao's do, and is not sharded."""
    is_subclass = hasattr(type(tensor), "__tensor_unflatten__")
    return is_subclass and not (isinstance(tensor, DTensor) or lists_shards(tensor) or tensor.is_nested)


def is_opaque(tensor: Tensor) -> bool:
    """Whether what this rank holds of it is a wrapper, and its values are not simply those of one inner tensor."""
    local = getattr(tensor, "_local_tensor", tensor)
    return is_wrapper(local) and _only_inner(local) is None


def _only_inner(wrapper: Any) -> Tensor | None:
    first, *others = (getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0])
    if not others and (first.shape, first.dtype) == (wrapper.shape, wrapper.dtype):
        return first
    return None


def plain(tensor: Tensor, name: Name) -> Tensor:
    """Give a detached view of `tensor`, which must be made of plain bytes."""
    kind = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter:
        if is_lazy(tensor):
            raise CheckpointError(f"{format_name(name)} belongs to a lazy module: run a forward pass first")
        if is_wrapper(tensor) and (inner := _only_inner(tensor)) is not None:
            return plain(inner, name)
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise CheckpointError(
                f"{format_name(name)} is a {kind.__name__}, a tensor subclass whose bytes are not its values. "
                "It can be stored only if it has __tensor_flatten__, and is not inside a DTensor"
            )
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_meta:
        raise CheckpointError(f"{format_name(name)} is on the meta device and has no memory: call to_empty() first")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise CheckpointError(
            f"{format_name(name)} is a sparse, quantized or nested tensor, which has no plain bytes. "
            "Convert it with to_dense(), int_repr() or unbind()"
        )
    if tensor.ndim > MAX_DIMS:
        raise CheckpointError(f"{format_name(name)} has more than {MAX_DIMS} dimensions")
    return tensor.detach()


def _wait(local: Any) -> Tensor:
    # The result of a redistribution is wrapped until its collective has been waited for.
    if type(local).__name__ != "AsyncCollectiveTensor":
        return local
    return local.wait()


def _place(tensor: DTensor, name: Name) -> tuple[Shape, Region, int]:
    """Compute the region ourselves: PyTorch's helper is wrong for some uneven FSDP-over-TP layouts."""
    mesh = tensor.device_mesh
    placements = tensor.placements
    shape = tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    where = (mesh.mesh == dist.get_rank()).nonzero().tolist()
    expected = [] if coordinate is None else [list(coordinate)]
    if where != expected:
        raise CheckpointError(
            f"{format_name(name)} is on a mesh left from an earlier process group: it puts this rank at {coordinate}, "
            f"not at {where}. Build the model again in a new process"
        )
    if coordinate is None:
        return shape, Region((0,) * len(shape), (0,) * len(shape)), 1
    # Ranks outside the mesh may hold the same part on meshes of their own.
    shards = math.prod(size for size, one in zip(mesh.shape, placements, strict=True) if not isinstance(one, Replicate))
    return shape, region_at(shape, mesh.shape, coordinate, placements, name), -(-dist.get_world_size() // shards)


def region_at(
    shape: Shape, mesh_shape: Sequence[int], coordinate: Sequence[int], placements: Sequence[Any], name: Name
) -> Region:
    """Work out the part of a tensor that lies at one place of its mesh."""
    splits: list[list[int]] = [[] for _ in shape]
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if isinstance(placement, _StridedShard):
            # This is how FSDP2 marks a split that it made after those of the later mesh dimensions.
            later = splits[placement.dim]
            if placement.split_factor != math.prod(mesh_shape[other] for other in later):
                raise _unsupported(name, placement, "its elements form no box")
            later.append(mesh_dim)
        elif type(placement) is ShardPlacement:
            splits[placement.dim].insert(0, mesh_dim)
        elif not isinstance(placement, Replicate):
            raise _unsupported(name, placement, "redistribute it to Shard or Replicate")
    starts = [0] * len(shape)
    sizes = list(shape)
    for dim, mesh_dims in enumerate(splits):
        for mesh_dim in mesh_dims:
            chunk = -(-sizes[dim] // mesh_shape[mesh_dim])
            skipped = min(chunk * coordinate[mesh_dim], sizes[dim])
            starts[dim] += skipped
            sizes[dim] = min(chunk, sizes[dim] - skipped)
    return Region(tuple(starts), tuple(sizes))


def spread_of(tensor: DTensor) -> Spread:
    mesh = tensor.device_mesh
    return tuple(mesh.shape), mesh.mesh_dim_names, tuple(getattr(item, "dim", None) for item in tensor.placements)


def like_others(shape: Shape, dtype: torch.dtype, spread: Any, others: Iterable[Tensor]) -> list[Callable[[], Tensor]]:
    """Find the ways to make a tensor that was saved with `spread`, by the DTensors that are live.

    Those of its shape show the layout, as a parameter does for its moments. Failing that, it is split along the same
    dimensions as before, on a mesh like its own.
    """
    others = [other for other in others if isinstance(other, DTensor)]
    alike = {(other.device_mesh, other.placements): other for other in others if other.shape == shape}
    same = [other for other in alike.values() if spread is not True and spread_of(other)[1:] == spread[1:]]
    if alike or spread is True:
        return [functools.partial(torch.empty_like, other, dtype=dtype) for other in same or alike.values()]
    _, names, dims = spread
    if any(dim is not None and not 0 <= dim < len(shape) for dim in dims):
        raise ValueError("a tensor is split along a dimension that it does not have")
    placements = [Replicate() if dim is None else ShardPlacement(dim) for dim in dims]
    meshes = [mesh for mesh in dict.fromkeys(other.device_mesh for other in others) if mesh.ndim == len(dims)]
    return [
        functools.partial(empty, shape, dtype=dtype, device_mesh=mesh, placements=placements)
        for mesh in [mesh for mesh in meshes if mesh.mesh_dim_names == names] or meshes
    ]


def around(local: Tensor, like: Any) -> DTensor:
    """Make `local` this rank's shard of a DTensor that is laid out as `like` is."""
    meta = like._spec.tensor_meta._replace(dtype=local.dtype)
    return DTensor(local, dataclasses.replace(like._spec, tensor_meta=meta), requires_grad=False)


def replicated(shape: Shape, dtype: torch.dtype, like: DTensor) -> DTensor:
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=[Replicate()] * like.device_mesh.ndim)


def _unsupported(name: Name, placement: Any, reason: str) -> CheckpointError:
    return CheckpointError(f"{format_name(name)} has the placement {placement!r}, which is not supported: {reason}")


def forget_meshes() -> None:
    """Clear DTensor's caches between process groups. They would give a new mesh the old one's coordinates."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()
    torch.compiler.reset()
