"""Describing an optimizer. Its state is stored under the canonical name of each parameter."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Adafactor, Optimizer

from ckpt_service.errors import abbreviate
from ckpt_service.format import Name, Role, format_name
from ckpt_service.format.values import refusal
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.optimizers.owners import Owners, Parameter, parameter_of
from ckpt_service.state.optimizers.views import View, kind_of, unowned, unwrapped
from ckpt_service.state.pieces import Agreement, Changes, Description
from ckpt_service.state.sharding.dtensor import Locator, is_opaque, is_wrapper, plain
from ckpt_service.state.sharding.fsdp1 import is_flat_parameter
from ckpt_service.state.union import scope_of
from ckpt_service.state.values.codec import add_value
from ckpt_service.state.values.instances import require_registered
from ckpt_service.state.values.lifted import add_lifted, bound_shard, tensors_in

# The keys under which torch.optim keeps one number for a parameter.
SCALAR_KEYS = frozenset({"step", "mu_product", "eta", "mu"})


def class_name(optimizer: Optimizer) -> str:
    return kind_of(unwrapped(optimizer)).__name__


def mixes_elements(optimizer: Optimizer) -> bool:
    """Whether its update of an element depends on the others, and so on how FSDP1 or DeepSpeed has cut them."""
    return issubclass(kind_of(optimizer), Adafactor | LBFGS)


def binding_name(key: str) -> Name:
    return key, "binding"


def binding(members: list[ModuleTensor]) -> list[Any]:
    """What must be the same for state that is bound to a shard to have a meaning."""
    return [(*parameter_of(member), *member.shard.region) for member in members]


def describe(description: Description, key: str, views: list[View], owners: Owners, locator: Locator) -> None:
    """Describe the optimizers under one key, but for their settings, which change at every step."""
    bindings: dict[Parameter, list[Any]] = {}
    seen: set[Parameter] = set()
    description.optimizers[key] = []
    for view in views:
        groups = owners.groups(key, view.optimizer)
        listed = [item for group in groups for item in group]
        names = {parameter_of(member) for _, members in listed for member in members}
        if twice := seen & names:
            raise refusal((key,), f"several of its parts train {abbreviate(map(format_name, sorted(twice)), 3)}")
        seen |= names
        states = [(owner, members, state) for owner, members in listed if (state := view.state.get(owner))]
        _describe_states(description, key, view.optimizer, states, bindings, locator)
        frozen = [member for owner, members in listed if not owner.requires_grad for member in members]
        parameters = [_names(owners, group) for group in groups]
        header = {"parameters": parameters, "frozen": [name for member in frozen for name in parameter_of(member)]}
        description.optimizers[key].append((header, scope_of(parameters)))
    if bindings:
        add_value(description, binding_name(key), bindings, (key,), Agreement.OWN)


def describe_settings(description: Description, key: str, views: list[View], locator: Locator) -> None:
    found = []
    scopes = []
    for view, (names, scope) in zip(views, description.optimizers[key], strict=True):
        other = unowned(view.state)
        header = {"class": class_name(view.optimizer), "groups": view.settings, "other": other, **names}
        header |= {"is_state_dict": True, "is_raw": view.is_raw}
        if view.extras:
            label = f"extras {scope:016x}"
            header["extras"] = label
            add_lifted(description, (key, label), view.extras, locator, Role.DATA, Agreement.REQUIRED)
        found.append(header)
        scopes.append(scope)
    if len(found) == 1:
        header = found[0]
    else:
        header = {"parts": found}
    add_value(description, (key,), header, (key,), Agreement.REQUIRED, scope=scope_of(scopes))


def _describe_states(
    description: Description,
    key: str,
    optimizer: Optimizer,
    states: list[tuple[Tensor, list[ModuleTensor], dict[str, Any]]],
    bindings: dict[Parameter, list[Any]],
    locator: Locator,
) -> None:
    # A field is bound for every sharded parameter if it is for one, whatever the shapes happen to be.
    bound_fields = {
        field
        for owner, members, state in states
        if members[0].is_sharded
        for field, item in state.items()
        if _is_bound(optimizer, owner, field, item)
    }
    for owner, members, state in states:
        for field, item in state.items():
            if type(item) not in (Tensor, int, float):
                if isinstance(item, DTensor) and is_opaque(item):
                    local = item.to_local()
                else:
                    local = item
                if _is_nested(local, owner):
                    require_registered(local, (key, *parameter_of(members[0]), field))
            is_spread = isinstance(item, DTensor) and not is_opaque(item)
            if field in bound_fields and members[0].is_sharded and not is_spread:
                bindings[parameter_of(members[0])] = binding(members)
                _describe_bound(description, (key, *parameter_of(members[0]), field), item, locator)
            else:
                _describe_item(description, key, owner, members, field, item, locator)


def _names(owners: Owners, group: list[tuple[Tensor, list[ModuleTensor]]]) -> list[str]:
    """Module keys and names by turns, in the order that a plain optimizer would list them."""
    members = [member for _, held in group for member in held]
    if any(is_flat_parameter(owner) for owner, _ in group):
        members = owners.in_model_order(members) + [member for member in members if member.role is Role.DATA]
    return [name for member in members for name in parameter_of(member)]


def _is_nested(item: Any, owner: Tensor) -> bool:
    """Whether it is stored as a value, with any tensors in it lifted out."""
    return not isinstance(item, Tensor) or is_opaque(item) or (is_wrapper(item) and type(item) is not type(owner))


def _is_bound(optimizer: Optimizer, owner: Tensor, field: Any, item: Any) -> bool:
    if type(item) in (int, float):
        return False
    if _is_nested(item, owner):
        return any(not isinstance(inner, DTensor) or is_opaque(inner) for inner in tensors_in(item).values())
    if isinstance(item, DTensor) or (field in SCALAR_KEYS and item.numel() == 1):
        return False
    if isinstance(owner, DTensor):
        return item.ndim > 0
    return item.shape != owner.shape or mixes_elements(optimizer)


def _describe_bound(description: Description, name: Name, item: Any, locator: Locator) -> None:
    description.bound.append(name)
    if isinstance(item, Tensor) and not (isinstance(item, DTensor) or is_wrapper(item)):
        description.add(name, Role.BOUND, bound_shard(plain(item, name)), Agreement.OWN, Changes.IN_STEP)
    else:
        add_lifted(description, name, item, locator, Role.BOUND, Agreement.OWN, Changes.IN_STEP)


def _describe_item(
    description: Description,
    key: str,
    owner: Tensor,
    members: list[ModuleTensor],
    field: str,
    item: Any,
    locator: Locator,
) -> None:
    is_tensor = not _is_nested(item, owner)
    known_scalar = field in SCALAR_KEYS and (not is_tensor or item.numel() == 1)
    if is_tensor:
        whole = locator.shard(item, (key, *parameter_of(members[0]), field), members[0].shard.replicas)
    for member in members:
        name = (key, member.key, member.names[0], field)
        held = member.shard
        if member.offset is not None and held.tensor.numel() == 0 and 0 not in held.shape:
            continue
        if not is_tensor:
            description.has_live_values = True
            if known_scalar:
                agreement = held.agreement
            else:
                agreement = Agreement.EXPECTED
            add_lifted(description, name, item, locator, Role.DERIVED, agreement, Changes.IN_STEP)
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
            if whole.shape == held.shape:
                role = Role.ELEMENTWISE
            else:
                role = Role.DERIVED
            description.add(name, role, whole, held.agreement, Changes.IN_STEP)
