"""FSDP2's sharded parameters, which a module does not show while gathered. Touches private attributes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

Unit = FSDPModule


def hidden_parameters(unit: Any) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The sharded parameters that a forward pass has replaced in their modules by gathered ones."""
    for group in _groups(unit._get_fsdp_state()):
        if not group.is_sharded:
            for parameter in group.fsdp_params:
                info = parameter._module_info
                places = zip(
                    [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True
                )
                for module, attribute in places:
                    yield module, attribute, parameter.sharded_param


def reshard(unit: Any) -> None:
    """Drop the gathered copies, which the next forward pass would use again."""
    for group in _groups(unit._get_fsdp_state()):
        group._to_sharded()


def gradient_slots(unit: Any) -> Iterator[tuple[Any, str]]:
    """The objects and attributes in which a unit accumulates gradients that it has not yet reduced."""
    for group in _groups(unit._get_fsdp_state()):
        yield from _slots(group, group.fsdp_params)


def has_unreduced_gradients(root: Any) -> bool:
    """Whether a backward pass under `set_requires_gradient_sync(False)` has left any. It samples each unit."""
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for group in _groups(state):
            trained = (parameter for parameter in group.fsdp_params if parameter.sharded_param.requires_grad)
            if any(getattr(*slot, None) is not None for slot in _slots(group, itertools.islice(trained, 1))):
                return True
    return False


def _slots(group: Any, parameters: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    yield group, "_partial_reduce_output"
    for parameter in parameters:
        yield from ((parameter, "unsharded_accumulated_grad"), (vars(parameter).get("_unsharded_param"), "grad"))


def _groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:
        groups = [state._fsdp_param_group]
    return [group for group in groups if group is not None]
