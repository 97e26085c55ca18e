"""How the state of an optimizer follows a parameter that has another size than it was saved with."""

import itertools
import re

from ckpt_service.format import Name, Role, Saved, Shape
from ckpt_service.state.modules.tree import ModuleTensor

# Optimizer state that is an average or a sum of gradients. Other state, such as a copy of the weights or Rprop's
# step sizes, would do harm if it began at zero.
_MOMENTS = re.compile(r"avg|mom|sum|var|square|velocity|grad|kahan|compensation|^(acc_delta|exp_inf|prev|mu|nu|m|v)$")
_OF_WEIGHTS = re.compile("param|weight")


def starts_at_zero(field: str) -> bool:
    return bool(_MOMENTS.search(field)) and not _OF_WEIGHTS.search(field)


def is_resized(saved: Saved, member: ModuleTensor, name: Name) -> bool:
    """Whether the state `name` was saved for a parameter of another size. One number suits any size."""
    info = saved.tensors.get(name)
    if info and info.role is Role.DERIVED and not info.shape:
        return False
    return _saved_shape(saved, member, name) != member.shard.shape


def factor_shape(saved: Saved, member: ModuleTensor, name: Name) -> Shape | None:
    """Resize a moment that is reduced over some dimensions of its parameter, as Adafactor's are. None if in doubt."""
    factor = saved.tensors[name].shape
    old = _saved_shape(saved, member, name)
    new = member.shard.shape
    if len(old) != len(new):
        return None
    if len(factor) == len(old):
        if any(size not in (1, was) for size, was in zip(factor, old, strict=True)):
            return None
        return tuple(now if size == was > 1 else size for size, was, now in zip(factor, old, new, strict=True))
    kept = itertools.combinations(range(len(old)), len(factor))
    shapes = {tuple(new[dim] for dim in dims) for dims in kept if tuple(old[dim] for dim in dims) == factor}
    if len(shapes) != 1:
        return None
    return shapes.pop()


def _saved_shape(saved: Saved, member: ModuleTensor, name: Name) -> Shape:
    """Give the shape that the parameter of the state `name` had."""
    tensors = saved.tensors
    if name in tensors and tensors[name].role is Role.ELEMENTWISE:
        return tensors[name].shape
    names = [name[1:3], *((member.key, alias) for alias in member.names)]
    return next((tensors[one].shape for one in names if one in tensors), member.shard.shape)
