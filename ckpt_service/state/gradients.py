"""Gradients, which no checkpoint holds: dropping them at a restore, and noticing those that a save leaves out."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckpt_service.state.sharding.dtensor import locals_and_layouts


def clear(slots: Iterable[tuple[Any, str]]) -> None:
    """Drop the gradient in each object's attribute. A CUDA graph goes on writing to its own, so those become zero."""
    held = [(owner, name, grad) for owner, name in slots if (grad := getattr(owner, name, None)) is not None]
    is_graphed = any(grad.is_cuda for _, _, grad in held) and _has_cuda_graphs()
    for owner, name, grad in held:
        if is_graphed or grad._is_view():  # or it is part of a wrapper's buffer
            grad.detach().zero_()
        if not is_graphed and name == "_saved_grad_shard":  # FSDP1 goes by whether it is there
            delattr(owner, name)
        elif not is_graphed:
            setattr(owner, name, None)


def _has_cuda_graphs() -> bool:
    if torch.cuda.get_allocator_backend() != "native":
        return False
    return any(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())


class GradientMark(NamedTuple):
    """One gradient of an optimizer as it was just after a step, by which a later backward pass shows."""

    storage: "weakref.ref[torch.UntypedStorage] | None"
    version: int

    @classmethod
    def of(cls, optimizer: Optimizer) -> Self:
        grad = _gradient(optimizer, iter)
        if grad is None:
            return cls(None, 0)
        return cls(weakref.ref(grad.untyped_storage()), grad._version)

    def has_accumulated(self, optimizer: Optimizer) -> bool:
        grad = _gradient(optimizer, iter)
        if grad is None or (
            self.storage and self.storage() is grad.untyped_storage() and self.version == grad._version
        ):
            return False
        # zero_grad(set_to_none=False) writes too. The first alone may be zero by design, as a new LoRA adapter's is.
        last = _gradient(optimizer, reversed)
        return bool(grad.any()) or (last is not None and bool(last.any()))


def is_stepped_by(others: Iterable[Optimizer], optimizer: Optimizer) -> bool:
    """Whether the gradient by which `optimizer` is judged belongs to one of the others too."""
    first = _with_gradient(optimizer, iter)
    return any(tensor is first for other in others for group in other.param_groups for tensor in group["params"])


def _gradient(optimizer: Optimizer, order: Callable[[list[Any]], Iterable[Any]]) -> Tensor | None:
    tensor = _with_gradient(optimizer, order)
    if tensor is None or tensor.grad is None:
        return None
    return locals_and_layouts([tensor.grad])[0][0]


def _with_gradient(optimizer: Optimizer, order: Callable[[list[Any]], Iterable[Any]]) -> Tensor | None:
    """Find the first parameter in that order that has a dense gradient."""
    tensors = itertools.chain.from_iterable(order(group["params"]) for group in order(optimizer.param_groups))
    leaves = filter(attrgetter("is_leaf"), tensors)
    return next((leaf for leaf in leaves if leaf.grad is not None and leaf.grad.layout is torch.strided), None)
