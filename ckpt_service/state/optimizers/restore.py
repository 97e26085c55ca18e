"""Restoring an optimizer. Its state is allocated from the checkpoint's keys: no step is ever run."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ckpt_service.format import Name, Region, Role, Shape, TensorInfo, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.regions import memory_order
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.optimizers import install
from ckpt_service.state.optimizers.describe import binding, binding_name, mixes_elements
from ckpt_service.state.optimizers.matching import Matching
from ckpt_service.state.optimizers.owners import Owners, Parameter, parameter_of
from ckpt_service.state.optimizers.resized import factor_shape, is_resized, starts_at_zero
from ckpt_service.state.optimizers.stored import StoredOptimizer, StoredPart
from ckpt_service.state.optimizers.views import (
    has_own_code,
    holder_of,
    inner_optimizers,
    settings_of,
)
from ckpt_service.state.pieces import Shard, dtype_name, empty_in_order, is_like
from ckpt_service.state.restore_plan import Read, RestorePlan
from ckpt_service.state.values import codec
from ckpt_service.state.values.instances import Classes
from ckpt_service.state.values.lifted import UNFIT, plan_lifted, read_bound, tensors_in

_MIXED = "different within one FSDP1 unit or ZeRO group, which can hold only one; give FSDP1 use_orig_params=True"
_BOUND = "bound to the shards that it was saved from, so only a local save on that very layout can restore it"
_NO_MOMENT = "of a resized parameter that is not known for a plain moment, and so cannot start at zero"


def plan_restore(plan: RestorePlan, key: str, optimizers: list[Optimizer], owners: Owners) -> None:
    """Plan the optimizers that are listed under `key`, whose parameters may have been split otherwise at the save."""
    classes = Classes(lambda: [settings_of(optimizer.param_groups) for optimizer in optimizers])
    stored = StoredOptimizer.read(plan.saved, key, classes)
    if not plan.knows(classes, key):
        return
    matchings = [Matching(plan, key, optimizer, stored, owners.groups(key, optimizer)) for optimizer in optimizers]
    if not all(matching.is_same_kind() for matching in matchings):
        return
    for matching in matchings:
        _OptimizerPlan(plan, matching).build()
    listed = {name for matching in matchings for name in matching.listed}
    frozen = stored.frozen
    # Freezing for a moment, as GANs do, leaves a parameter its state.
    left = (
        format_name(name)
        for group in stored.groups
        for name in group.parameters
        if name not in listed and (name in stored.fields or (frozen is not None and name not in frozen))
    )
    plan.leave(key, f"trained by {key} at the save, but not here", left)


class _OptimizerPlan:
    def __init__(self, plan: RestorePlan, matching: Matching) -> None:
        self._plan = plan
        self._matching = matching
        self._key = matching.key
        self._names = matching.names
        self._optimizer = matching.optimizer
        self._stored = matching.stored
        self._holder = holder_of(self._optimizer)
        self._states: dict[Tensor, dict[str, Any]] = {}
        self._placed_scalars: list[tuple[Tensor, Tensor]] = []
        self._bindings: Mapping[Parameter, Any] | None = None

    def build(self) -> None:
        plan = self._plan
        key = self._key
        optimizer = self._optimizer
        matching = self._matching
        settings = matching.settings()
        held = {id(item) for group in self._holder.param_groups for item in group["params"]}
        for group, live, saved in zip(matching.groups, optimizer.param_groups, settings, strict=True):
            for owner, members in group:
                if id(owner) in held and any(member in matching.saved for member in members):
                    self._plan_owner(owner, members, live | saved)
        part = self._stored.part_for(plan.saved, list(matching.saved.values()))
        if part is None:
            plan.mismatch("optimizer state that belongs to no parameter, and differed between the saved parts", key)
            restored = install.Restored(self._states, settings, {}, {})
        else:
            restored = install.Restored(self._states, settings, part.other, self._plan_extras(part))
        plan.finishers += [functools.partial(item.copy_, value) for item, value in self._placed_scalars]
        if part and part.is_state_dict and has_own_code(optimizer):
            plan.finishers.append(functools.partial(install.load, optimizer, restored, part.is_raw))
            return
        if part and not part.is_state_dict and self._holder is optimizer and inner_optimizers(optimizer):
            plan.note("left as it is, since the first release did not save it", f"the optimizer inside {key}")
        plan.finishers.append(functools.partial(install.put_in_place, optimizer, restored))

    def _plan_extras(self, part: StoredPart) -> dict[Any, Any]:
        plan = self._plan
        optimizer = self._optimizer
        if part.extras is None:
            return {}
        if not has_own_code(optimizer):
            plan.mismatch("saved with more in its state dict, which no code of the optimizer here loads", self._key)
            return {}
        if part.parameters != set(self._names.values()):
            plan.note("given the rest of the state dict of an optimizer that trained other parameters", self._key)
        extras = plan_lifted(plan, part.extras, optimizer.state_dict)
        with parsing(plan.saved.path):
            if extras is UNFIT:
                return {}
            return dict(extras)

    def _plan_owner(self, owner: Tensor, members: list[ModuleTensor], group: Mapping[str, Any]) -> None:
        plan = self._plan
        flattened = members[0].offset is not None
        if flattened and owner.numel() == 0:
            # FSDP1 gives it no gradient on this rank, so state here would only go stale.
            self._states[owner] = {}
            return
        holders: dict[str, list[tuple[ModuleTensor, Name]]] = {}
        for member in members:
            for field in self._stored.fields.get(self._names[member], ()):
                name = (self._key, *self._names[member], field)
                if self._kind_of(member, name) != "absent":
                    holders.setdefault(field, []).append((member, name))
        if holders and not self._is_bound_here(members):
            for member in members:
                if self._names[member] not in self._stored.fields and member.shard.tensor.numel():
                    plan.note(
                        f"no state in {self._key}, so zeros in their flat tensor's", format_name(parameter_of(member))
                    )
        existing = getattr(self._holder, "state", {}).get(owner, {})
        reads_before = len(plan.reads)
        state = {}
        try:
            for field, held in holders.items():
                if not all(plan.agrees(name) for _, name in held):
                    raise _Unfit
                state[field] = self._plan_field(owner, members, held, existing.get(field), group)
        except _Unfit:
            del plan.reads[reads_before:]
        else:
            self._states[owner] = state

    def _if_free(self, item: Any) -> Tensor | None:
        is_dense = isinstance(item, Tensor) and item.layout is torch.strided
        if is_dense and self._plan.claim(item):
            return item
        return None

    def _plan_field(
        self,
        owner: Tensor,
        members: list[ModuleTensor],
        held: list[tuple[ModuleTensor, Name]],
        existing: Any,
        group: Mapping[str, Any],
    ) -> Any:
        plan = self._plan
        name = held[0][1]
        kinds = [self._kind_of(*pair) for pair in held]
        infos = [kind if isinstance(kind, TensorInfo) else None for kind in kinds]
        if len({info and (info.role, info.dtype) for info in infos}) > 1:
            raise self._unfit("of different types within one FSDP1 unit or ZeRO group", name)
        info = infos[0]
        if info is None:
            return self._plan_value(owner, members, held, existing)
        existing = self._if_free(existing)
        if info.role is Role.BOUND:
            return self._plan_bound(owner, members, name, existing)
        if info.role is Role.SCALAR:
            if info.device != "cpu" or group.get("fused") or group.get("capturable"):
                return self._plan_scalar(held, existing, owner.device)
            return self._plan_scalar(held, existing, torch.device("cpu"))
        if members[0].offset is not None and (info.role is Role.DERIVED or mixes_elements(self._optimizer)):
            raise self._unfit(
                "about the whole parameter, which FSDP1 or ZeRO has flattened; restore into FSDP2 or a plain model, "
                "or use a local save on this layout",
                name,
            )
        resized = [other for member, other in held if is_resized(plan.saved, member, other)]
        if resized and not plan.resize and info.role is Role.DERIVED:
            raise self._unfit("of a parameter of another shape", resized[0])
        if resized and plan.resize and not starts_at_zero(name[-1]):
            raise self._unfit(_NO_MOMENT, resized[0])
        # What no read fills must be zeros.
        reusable = existing if len(held) == len(members) and not resized else None
        item = self._allocate(owner, held[0][0], name, reusable)
        whole = plan.locator.shard(item, name)
        for member, other in held:
            shard = whole
            if member.offset is not None:
                shard = member.shard._replace(
                    tensor=whole.tensor[member.offset : member.offset + member.shard.region.numel]
                )
            if not plan.fill(other, shard):
                raise _Unfit
        return item

    def _allocate(self, owner: Tensor, member: ModuleTensor, name: Name, existing: Any) -> Tensor:
        """Make room for a tensor of state. One that is there is filled in place, so a rollback needs no second copy."""
        info = self._plan.saved.tensors[name]
        parameter = self._plan.saved.tensors.get(name[1:3])
        is_derived = info.role is Role.DERIVED
        dtype = self._dtype_for(member, name)
        if is_derived and is_resized(self._plan.saved, member, name):
            if (factor := factor_shape(self._plan.saved, member, name)) is None:
                raise self._unfit("whose shape does not tell how it follows its resized parameter", name)
            return owner.new_zeros(factor, dtype=dtype).detach()
        if is_derived:
            shape = info.shape
        else:
            shape = tuple(owner.shape)
        # Strides decide the order in which a kernel sums. Those that were the parameter's go on following it.
        follows = not is_derived and (shape != info.shape or (parameter is not None and parameter.order == info.order))
        if follows or member.is_sharded:
            order = None
        else:
            order = info.order
        if _fits(existing, owner, shape, dtype) and order in (None, memory_order(shape, existing.stride())):
            return existing
        if order is not None or member.is_opaque:
            return empty_in_order(shape, order, dtype, owner.device)
        if is_derived:
            return owner.new_empty(shape, dtype=dtype).detach()
        return torch.zeros_like(owner, dtype=dtype).detach()

    def _dtype_for(self, member: ModuleTensor, name: Name) -> torch.dtype:
        """State keeps its dtype, unless that was its parameter's, which has changed."""
        parameter = self._plan.saved.tensors.get(name[1:3])
        live = member.shard.tensor.dtype
        follows = parameter is not None and parameter.dtype == self._plan.saved.tensors[name].dtype != dtype_name(live)
        if follows:
            return live
        return self._plan.dtype(name)

    def _plan_value(
        self, owner: Tensor, members: list[ModuleTensor], held: list[tuple[ModuleTensor, Name]], existing: Any
    ) -> Any:
        plan = self._plan
        name = held[0][1]
        is_bound = name in plan.saved.per_rank
        if is_bound:
            if not self._is_bound_here(members):
                raise self._unfit(_BOUND, name)
        elif len({plan.saved.value(other) for _, other in held}) > 1:
            raise self._unfit(_MIXED, name)
        elif members[0].offset is not None and mixes_elements(self._optimizer) and not self._is_bound_here(members):
            raise self._unfit(_BOUND, name)
        value = plan_lifted(plan, name, lambda: existing, owner=owner)
        if value is UNFIT:
            raise _Unfit
        must_follow = plan.resize and any(is_resized(plan.saved, *pair) for pair in held)
        if must_follow and any(item.ndim for item in tensors_in(value).values()):
            raise self._unfit(_NO_MOMENT, name)
        is_whole = any(item.ndim and not isinstance(item, DTensor) for item in tensors_in(value).values())
        if is_whole and members[0].is_sharded and not is_bound:
            raise self._unfit("about the whole parameter, which is sharded here; restore into a plain model", name)
        return value

    def _plan_scalar(self, held: list[tuple[ModuleTensor, Name]], existing: Any, device: torch.device) -> Tensor:
        plan = self._plan
        name = held[0][1]
        probes = []
        for _, other in held:
            shape = plan.saved.tensors[other].shape
            probes.append(torch.empty(shape, dtype=plan.dtype(other), device="cpu"))
            plan.probes.append(Read(other, Shard(shape, Region.whole(shape), probes[-1])))

        def check() -> None:
            if any(not torch.equal(probe, probes[0]) for probe in probes[1:]):
                plan.refuse(_MIXED, format_name(name))

        plan.checks.append(check)
        item = torch.empty_like(probes[0], device=device)
        if type(existing) is Tensor and is_like(existing, item) and existing.device == item.device:
            item = existing
        self._placed_scalars.append((item, probes[0]))
        return item

    def _plan_bound(self, owner: Tensor, members: list[ModuleTensor], name: Name, existing: Any) -> Tensor:
        if not self._is_bound_here(members):
            raise self._unfit(_BOUND, name)
        device = owner.device
        if self._plan.saved.tensors[name].device == "cpu":
            device = torch.device("cpu")
        return read_bound(self._plan, name, existing, device)

    def _kind_of(self, member: ModuleTensor, name: Name) -> TensorInfo | Literal["value", "absent"]:
        """Say what was saved under a name. Where the ranks of a local save differed, it is what this rank saved."""
        plan = self._plan
        saved = self._plan.saved
        info = saved.tensors.get(name)
        is_uneven = name in saved.unequal or name in saved.per_rank or (info and info.role is Role.BOUND)
        if not is_uneven or saved.world_size != plan.world_size:
            return info or "value"
        if info and saved.own_region(name) is not None:
            return info
        if plan.is_own(name):
            return "value"
        if name not in saved.unequal and not member.shard.region.numel:
            return "absent"
        if not any(saved.own_region((member.key, alias)) == member.shard.region for alias in member.names):
            return info or "value"  # its shard is empty, or the layout is another and will be refused
        return "absent"

    def _is_bound_here(self, members: list[ModuleTensor]) -> bool:
        """Whether this very rank saved bound state for this very shard."""
        if self._bindings is None:
            saved = self._plan.saved
            name = binding_name(self._key)
            data = None
            if saved.world_size == self._plan.world_size:
                data = saved.rank_values(name, [self._plan.rank])[0]
            if data:
                self._bindings = codec.decode(data, saved.path)
            else:
                self._bindings = {}
        return self._bindings.get(parameter_of(members[0])) == binding(members)

    def _unfit(self, what: str, name: Name) -> "_Unfit":
        self._plan.mismatch(f"optimizer state {what}", format_name(name))
        return _Unfit()


class _Unfit(Exception):
    """A parameter's state cannot be restored, and the plan has been told why."""


def _fits(existing: Any, owner: Tensor, shape: Shape, dtype: torch.dtype) -> bool:
    return (
        isinstance(existing, Tensor)
        and isinstance(existing, DTensor) == isinstance(owner, DTensor)
        and (existing.shape, existing.dtype, existing.device) == (shape, dtype, owner.device)
    )
