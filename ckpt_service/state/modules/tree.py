"""A module tree as it was before any wrapper: its tensors under their canonical names."""

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Region, Role, format_name
from ckpt_service.state.deepspeed.kinds import is_engine, refuse_stray
from ckpt_service.state.deepspeed.partitions import partitions
from ckpt_service.state.parts import Component, components_of
from ckpt_service.state.pieces import Shard
from ckpt_service.state.sharding import fsdp1, fsdp2
from ckpt_service.state.sharding.dtensor import Locator, is_opaque
from ckpt_service.state.values.lifted import tensors_in

# What torch's wrappers add to names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PLAIN = (Tensor, nn.Parameter, DTensor)
# Takes `vars(module)`. A survey maps it over thousands.
module_fields = itemgetter("_state_dict_hooks", "_non_persistent_buffers_set", "_parameters", "_buffers", "_modules")


@dataclass(slots=True, eq=False)
class ModuleTensor:
    """A parameter or buffer. A tied one has several names, and is stored under the first."""

    key: str
    names: list[str]
    role: Role
    shard: Shard
    owner: Tensor  # what an optimizer lists: the tensor itself, FSDP1's flat parameter or DeepSpeed's master
    offset: int | None = None  # of the shard in a flattened owner
    working: Shard | None = None  # the copy that a DeepSpeed engine computes with, where `shard` is the master's
    changes_in_forward: bool = False
    is_observed: bool = False  # a quantization observer's range, which is infinite whenever it is reset
    local_names: list[str] = field(default_factory=list)  # those in its own module, before any `rename`
    is_opaque: bool = False  # a subclass that is stored as its inner tensors; `shard` has the first of those

    @property
    def is_sharded(self) -> bool:
        return self.offset is not None or isinstance(self.owner, DTensor)


class Tree:
    """Walks one module under the state key `key`. Reads only: no hook runs and no collective is made."""

    def __init__(self, key: str, component: Component, locator: Locator) -> None:
        self.key = key
        self.global_name = component.global_name
        self.is_renamed = bool(component.renames)
        self.members: list[ModuleTensor] = []
        self.by_name: dict[str, ModuleTensor] = {}  # in the order of the unwrapped model's state dict
        self.by_local_name: dict[str, ModuleTensor] = {}
        self.modules: list[tuple[str, nn.Module]] = []  # each with the prefix of its tensors' local names
        self.fsdp1_prefixes: list[str] = []
        self._locator = locator
        self._units: list[Any] = []
        self._by_identity: dict[int, ModuleTensor] = {}
        self._replaced: dict[int, dict[str, Tensor | fsdp1.Flattened]] = {}
        self.is_engine = is_engine(component.value)
        root = component.value
        self._partitions = {}
        if self.is_engine:
            self._partitions = partitions(root)
            root = root.module
        self._visit(root, "", False)

    @functools.cached_property
    def addresses(self) -> set[tuple[int, int]]:
        return {(member.shard.tensor.data_ptr(), member.shard.tensor.nbytes) for member in self.members}

    @functools.cached_property
    def _masters(self) -> set[int]:
        """An engine sees to the gradients of these itself."""
        return {id(partition.owner) for partition in self._partitions.values()}

    def reshard(self) -> None:
        """Make the next forward pass read the shards, whatever an evaluation pass has left gathered."""
        for unit in self._units:
            if isinstance(unit, fsdp1.Wrapper):
                fsdp1.reshard(unit)
            else:
                fsdp2.reshard(unit)

    def gradient_slots(self) -> Iterator[tuple[Any, str]]:
        """Every object and attribute that may hold a gradient of these parameters."""
        own = (member for member in self.members if id(member.owner) not in self._masters)
        yield from ((member.owner, "grad") for member in own if member.role is Role.PARAMETER)
        for unit in self._units:
            if isinstance(unit, fsdp1.Wrapper):
                yield from fsdp1.gradient_slots(unit)
            else:
                yield from fsdp2.gradient_slots(unit)

    def _visit(self, module: nn.Module, prefix: str, in_fsdp1: bool) -> None:
        if prefix or not self.is_engine:
            refuse_stray(self.key, module)
        self._note_sharding(module, prefix)
        inner = _wrapped(module)
        if inner is not None:
            self._visit(inner, prefix, in_fsdp1 or isinstance(module, fsdp1.Wrapper))
            return
        if not in_fsdp1 and fsdp1.has_lost_parameters(module):
            raise self._inside_unit(prefix)
        self.modules.append((prefix, module))
        replaced = self._replaced.get(id(module), {})
        for attribute, parameter in {**replaced, **module._parameters, **replaced}.items():
            if parameter is None or (in_fsdp1 and attribute == "_flat_param"):
                continue
            if not self.is_engine:
                refuse_stray(self.key, parameter)
            member = self._add(prefix + attribute, parameter, Role.PARAMETER)
            member.changes_in_forward |= module.__dict__.get("max_norm") is not None
        for attribute, buffer in module._buffers.items():
            if buffer is not None:
                role = Role.BUFFER
                if attribute in module._non_persistent_buffers_set:
                    role = Role.TRANSIENT
                member = self._add(prefix + attribute, buffer, role)
                member.is_observed = hasattr(type(module), "calculate_qparams")
        for attribute, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{attribute}.", in_fsdp1)

    def _note_sharding(self, module: nn.Module, prefix: str) -> None:
        found: Any = ()
        if isinstance(module, fsdp1.Wrapper):
            self.fsdp1_prefixes.append(prefix)
            self._units.append(module)
            found = fsdp1.parameters(module)
        elif isinstance(module, fsdp2.Unit):
            self._units.append(module)
            found = fsdp2.hidden_parameters(module)
        for owner, attribute, item in found:
            self._replaced.setdefault(id(owner), {})[attribute] = item

    def _add(self, local: str, item: Tensor | fsdp1.Flattened, role: Role) -> ModuleTensor:
        name = self.global_name(local)
        member = self._by_identity.get(id(item))
        if member is None or (member.role is Role.TRANSIENT) != (role is Role.TRANSIENT):
            member = self._member(name, item, role)
            self._by_identity[id(item)] = member
            self.members.append(member)
        if self.by_name.setdefault(name, member) is not member:
            raise CheckpointError(f"rename gives two tensors of state[{self.key!r}] the name {name}")
        member.names.append(name)
        member.local_names.append(local)
        self.by_local_name[local] = member
        return member

    def _member(self, name: str, item: Tensor | fsdp1.Flattened, role: Role) -> ModuleTensor:
        if isinstance(item, fsdp1.Flattened):
            return ModuleTensor(self.key, [], role, *item)
        if partition := self._partitions.get(id(item)):
            return ModuleTensor(self.key, [], role, *partition)
        if fsdp1.is_flattened(item):
            raise self._inside_unit(name)
        if type(item) not in _PLAIN and is_opaque(item):
            first = self._locator.shard(next(iter(tensors_in(item).values())), (self.key, name))
            shard = first._replace(shape=tuple(item.shape), region=Region.whole(tuple(item.shape)))
            return ModuleTensor(self.key, [], role, shard, item, is_opaque=True)
        return ModuleTensor(self.key, [], role, self._locator.shard(item, (self.key, name)), item)

    def _inside_unit(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{format_name((self.key, name.rstrip('.')))} is sharded by an FSDP1 unit that is not part of "
            f"state[{self.key!r}]. Put the outermost FullyShardedDataParallel module in the state"
        )


def trees_of(key: str, value: Any, locator: Locator) -> list[Tree]:
    """Walk a module, or each of the parts of one."""
    return [Tree(key, component, locator) for component in components_of(value)]


def unwrapped_at(module: nn.Module, prefix: str) -> nn.Module:
    """Find the module whose tensors' local names start with `prefix`."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    if not prefix:
        return module
    child, _, rest = prefix.partition(".")
    return unwrapped_at(module.get_submodule(child), rest)


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper. Going by type leaves alone a real child that is called `module`."""
    if isinstance(module, DistributedDataParallel | DataParallel | fsdp1.Wrapper) or is_engine(module):
        return cast(nn.Module, module.module)
    if isinstance(module, ActivationWrapper):
        return module._checkpoint_wrapped_module
    # Slow to import, and nothing can be compiled unless it has been.
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is not None and isinstance(module, dynamo.OptimizedModule):
        return module._orig_mod
    return None
