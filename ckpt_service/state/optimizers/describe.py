"""Describing an optimizer. Its state is stored under the canonical name of each parameter."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Adafactor, Optimizer

from ckpt_service.format import Name, Region, Role
from ckpt_service.format.values import refusal
from ckpt_service.state.codec import add_value
from ckpt_service.state.data import tensors_in
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.optimizers.owners import Owners, parameter_of
from ckpt_service.state.pieces import Agreement, Changes, Description, Shard
from ckpt_service.state.sharding.dtensor import Locator, plain
from ckpt_service.state.sharding.fsdp1 import is_flat_parameter

# The keys under which torch.optim keeps one number for a parameter.
SCALAR_KEYS = frozenset({"step", "mu_product", "eta", "mu"})


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Find the real optimizer inside a wrapper of Accelerate's or Lightning's."""
    inner = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def class_name(optimizer: Optimizer) -> str:
    return type(unwrapped(optimizer)).__name__


def mixes_elements(optimizer: Optimizer) -> bool:
    """Whether its update of an element depends on the others, and so on how FSDP1 has cut them."""
    return isinstance(optimizer, Adafactor | LBFGS)


def binding_name(key: str) -> Name:
    return key, "binding"


def binding(members: list[ModuleTensor]) -> list[Any]:
    """What must be the same for state that is bound to a shard to have a meaning."""
    return [(*parameter_of(member), *member.shard.region) for member in members]


def describe(description: Description, key: str, optimizer: Optimizer, owners: Owners, locator: Locator) -> None:
    """Describe all but its settings, which change at every step."""
    _refuse_hidden_state(key, optimizer)
    groups = owners.groups(key, optimizer)
    listed = [item for group in groups for item in group]
    states = [(owner, members, state) for owner, members in listed if (state := optimizer.state.get(owner))]
    # A key is bound for every sharded parameter if it is for one, whatever the shapes happen to be.
    bound_keys = {
        field
        for owner, members, state in states
        if _is_sharded(owner, members)
        for field, item in state.items()
        if _is_bound(optimizer, owner, field, item)
    }
    bindings = {}
    for owner, members, state in states:
        for field, item in state.items():
            if not isinstance(field, str):
                raise refusal(
                    (key, "state", members[0].names[0], field), "the keys of a parameter's state must be strings"
                )
            if field in bound_keys and _is_sharded(owner, members):
                bindings[parameter_of(members[0])] = binding(members)
                _describe_bound(description, (key, *parameter_of(members[0]), field), item)
            else:
                _describe_item(description, key, owner, members, field, item, locator)
    if bindings:
        add_value(description, binding_name(key), bindings, (key,), Agreement.OWN)
    frozen = [member for owner, members in listed if not owner.requires_grad for member in members]
    description.optimizers[key] = {
        "parameters": [_names(owners, group) for group in groups],
        "frozen": [name for member in frozen for name in parameter_of(member)],
    }


def settings_of(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {field: item for field, item in group.items() if field not in ("params", "param_names")} for group in groups
    ]


def describe_settings(description: Description, key: str, optimizer: Optimizer, names: dict[str, Any]) -> None:
    groups = settings_of(optimizer.param_groups)
    other = {field: item for field, item in optimizer.state.items() if not isinstance(field, Tensor)}
    header = {"class": class_name(optimizer), "groups": groups, "other": other, **names}
    add_value(description, (key,), header, (key,), Agreement.REQUIRED)


def _names(owners: Owners, group: list[tuple[Tensor, list[ModuleTensor]]]) -> list[str]:
    """Module keys and names by turns, in the order that a plain optimizer would list them."""
    members = [member for _, held in group for member in held]
    if any(is_flat_parameter(owner) for owner, _ in group):
        members = owners.in_model_order(members) + [member for member in members if member.role is Role.DATA]
    return [name for member in members for name in parameter_of(member)]


def _is_sharded(owner: Tensor, members: list[ModuleTensor]) -> bool:
    return members[0].offset is not None or isinstance(owner, DTensor)


def _is_bound(optimizer: Optimizer, owner: Tensor, field: Any, item: Any) -> bool:
    if not isinstance(item, Tensor):
        return type(item) not in (int, float) and bool(tensors_in(item))
    if isinstance(item, DTensor) or (field in SCALAR_KEYS and item.numel() == 1):
        return False
    if isinstance(owner, DTensor):
        return item.ndim > 0
    return item.shape != owner.shape or mixes_elements(optimizer)


def _describe_bound(description: Description, name: Name, item: Any) -> None:
    description.bound.append(name)
    if not isinstance(item, Tensor):
        add_value(description, name, item, name, Agreement.OWN)
        return
    local = plain(item, name)
    # It is part of no larger tensor. Its region, which each rank has its own of, gives its shape.
    shard = Shard((), Region.whole(tuple(local.shape)), local, 1)
    description.add(name, Role.BOUND, shard, Agreement.OWN, Changes.IN_STEP)


def _describe_item(
    description: Description,
    key: str,
    owner: Tensor,
    members: list[ModuleTensor],
    field: str,
    item: Any,
    locator: Locator,
) -> None:
    is_tensor = isinstance(item, Tensor)
    known_scalar = field in SCALAR_KEYS and (not is_tensor or item.numel() == 1)
    if is_tensor:
        whole = locator.shard(item, (key, *parameter_of(members[0]), field), members[0].shard.replicas)
    for member in members:
        name, held = (key, member.key, member.names[0], field), member.shard
        if member.offset is not None and held.tensor.numel() == 0 and 0 not in held.shape:
            continue
        if not is_tensor:
            description.has_live_values = True
            add_value(description, name, item, name, held.agreement if known_scalar else Agreement.EXPECTED)
        elif known_scalar:
            description.add(name, Role.SCALAR, whole, held.agreement)
        elif member.offset is not None:
            view = whole.tensor[member.offset : member.offset + held.region.numel]
            description.add(
                name, Role.ELEMENTWISE, held._replace(tensor=view, source=item), held.agreement, Changes.IN_STEP
            )
        elif isinstance(owner, DTensor) and not isinstance(item, DTensor):
            description.add(name, Role.SCALAR, whole, Agreement.EXPECTED)
        else:
            role = Role.ELEMENTWISE if whole.shape == held.shape else Role.DERIVED
            description.add(name, role, whole, held.agreement, Changes.IN_STEP)


def _refuse_hidden_state(key: str, optimizer: Optimizer) -> None:
    if hasattr(optimizer, "consolidate_state_dict"):
        raise refusal((key,), "ZeroRedundancyOptimizer is not supported. Use FSDP, or list PerRank(optimizer.optim)")
    if type(optimizer).state_dict is not Optimizer.state_dict:
        extra = optimizer.state_dict().keys() - {"state", "param_groups"}
        if extra:
            raise refusal(
                (key,),
                f"{type(optimizer).__name__} keeps {sorted(map(str, extra))} outside its state and groups, which "
                "cannot be resharded. List it as PerRank(optimizer)",
            )
