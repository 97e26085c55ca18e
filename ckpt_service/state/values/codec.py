"""Values that may hold torch objects. Tensors are stored inside the value, unless they are lifted out."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_intdigest

from ckpt_service.format import values
from ckpt_service.format.layout import Name, as_order, as_shape
from ckpt_service.format.part import MAX_VALUE_BYTES
from ckpt_service.format.regions import Shape, memory_order
from ckpt_service.format.values import Path, Tagged, format_path, refusal
from ckpt_service.state.pieces import (
    Agreement,
    Description,
    Value,
    bits_of,
    bytes_of,
    device_of_type,
    dtype_name,
    dtype_named,
    empty_in_order,
)
from ckpt_service.state.sharding.dtensor import ShardedTensor, is_wrapper, plain
from ckpt_service.state.values.instances import Classes, take_apart

# Makes a piece of a tensor, and returns what stands for it in the value.
Lift = Callable[[Tensor, Path], Tagged]


def add_value(
    description: Description,
    name: Name,
    value: Any,
    path: Path,
    agreement: Agreement,
    lift: Lift | None = None,
    scope: int = 0,
) -> None:
    """Capture `value` under `name`. Errors call it `path`."""

    def extension(item: Any, at: Path) -> list[Any] | Tagged | None:
        is_piece = isinstance(item, Tensor) and not is_wrapper(item)
        if lift and is_piece:
            return lift(item, at)
        return torch_object(item, at)

    data = values.encode(value, path, extension)
    if len(data) > MAX_VALUE_BYTES:
        raise refusal(path, "its plain data is past the limit of 1 GiB. Hold the bulk in tensors, outside PerRank")
    digest = 0
    if description.world_size > 1 and agreement not in (Agreement.TRUSTED, Agreement.OWN):
        digest = xxh3_64_intdigest(values.encode(value, path, extension, canonical=True))
    if name in description.values and description.values[name].data != data:
        raise refusal(path, "two parts have different values under this name. Tell them apart with Parts(rename=...)")
    description.values[name] = Value(data, agreement, digest, scope)


def encode(value: Any, path: Path) -> bytes:
    return values.encode(value, path, torch_object)


def decode(
    data: bytes,
    path: str,
    lifted: Mapping[str, Callable[..., Any]] | None = None,
    *,
    cpu: bool = False,
    objects: Sequence[Any] = (),
    classes: Classes | None = None,
) -> Any:
    """Decode a value read from `path`. `lifted` gives the tensors that were lifted out of it, by their tags."""

    def tensor(dtype: str, shape: tuple[int, ...], device: str, form: str, raw: bytes, order: Shape = ()) -> Tensor:
        kind = dtype_named(dtype)
        if math.prod(as_shape(shape)) * kind.itemsize != len(raw):
            raise ValueError("a tensor's bytes do not fit its shape")
        built = torch.empty(shape, dtype=kind, device="cpu")
        bytes_of(built).numpy().data[:] = raw
        if as_order(order, shape):
            dense = built
            built = empty_in_order(shape, order, kind, "cpu")
            bits_of(built).copy_(bits_of(dense))
        if not cpu:
            built = built.to(device_of_type(device))
        return in_form(built, form)

    classes = classes or Classes()
    extensions: dict[str, Callable[..., Any]] = {
        "tensor": tensor,
        "dtype": dtype_named,
        "object": objects.__getitem__,
        "device": _device,
        "Size": lambda *sizes: torch.Size(sizes),
        "instance": classes.instance,
        "subclass": classes.subclass,
    }
    return values.decode(data, path, extensions | dict(lifted or {}))


def form_of(tensor: Tensor) -> str:
    """What a tensor is besides its values."""
    if isinstance(tensor, ShardedTensor):
        return ""
    form = ""
    if isinstance(tensor, nn.Parameter):
        form = "parameter"
    if tensor.requires_grad:
        form += "+grad"
    return form


def in_form(tensor: Tensor, form: str) -> Tensor:
    requires_grad = form.endswith("+grad")
    if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"a tensor of {tensor.dtype} cannot have a gradient")
    if form.startswith("parameter"):
        return nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def torch_object(value: Any, path: Path) -> list[Any] | Tagged | None:
    if isinstance(value, DTensor | ShardedTensor):
        kind = type(value).__name__
        raise refusal(path, f"a {kind} cannot be stored here. Use its local shard, or give it a state key of its own")
    if isinstance(value, Tensor) and not is_wrapper(value):
        local = plain(value, (format_path(path),)).resolve_conj().resolve_neg()
        raw = bytes_of(bits_of(local).cpu().contiguous()).numpy().tobytes()
        order = memory_order(tuple(local.shape), local.stride())
        fields = dtype_name(local.dtype), ["tuple", *local.shape], local.device.type, form_of(value), raw
        if order:
            return ["tensor", *fields, ["tuple", *order]]
        return ["tensor", *fields]
    if isinstance(value, torch.dtype):
        return ["dtype", dtype_name(value)]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, torch.Size):
        return ["Size", *value]
    return take_apart(value)


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
