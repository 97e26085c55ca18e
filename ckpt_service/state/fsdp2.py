"""FSDP2's sharded parameters, which a module does not show while gathered. Touches private attributes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

Unit = FSDPModule


def hidden_parameters(unit: Any) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The sharded parameters that a forward pass has replaced in their modules by gathered ones."""
    for group in _groups(unit):
        if not group.is_sharded:
            for parameter in group.fsdp_params:
                info = parameter._module_info
                places = zip(
                    [info.module, *info.shared_modules],
                    [info.param_name, *info.shared_param_names],
                    strict=True,
                )
                for module, attribute in places:
                    yield module, attribute, parameter.sharded_param


def reshard(unit: Any) -> None:
    """Drop the gathered copies, which the next forward pass would use again."""
    for group in _groups(unit):
        group._to_sharded()


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [group for group in ([state._fsdp_param_group] if groups is None else groups) if group is not None]
