"""Restoring an optimizer. Its state is allocated from the checkpoint's keys: no step is ever run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ckpt_service.format.envelope import parsing
from ckpt_service.format.layout import Name, Role, spell
from ckpt_service.format.regions import Region, Shape
from ckpt_service.format.saved import Saved
from ckpt_service.state import codec
from ckpt_service.state.optimizer_save import binding, binding_name, class_name, mixes_elements
from ckpt_service.state.owners import Owners, Parameter, parameter_of
from ckpt_service.state.pieces import Shard, dtype_name
from ckpt_service.state.plan import Plan, Read
from ckpt_service.state.tree import Member

# These choose kernels, so a change is worth a note.
_VARIANTS = ("fused", "foreach", "capturable")
_BOUND = "bound to the shards that it was saved from, so only a local save on that very layout can restore it"


@dataclass(frozen=True)
class StoredOptimizer:
    """What a checkpoint says about the optimizer under one key."""

    class_name: str | None
    groups: list[dict[str, Any]]
    parameters: list[list[Parameter]]
    frozen: set[Parameter]
    other: dict[Any, Any]
    fields: dict[Parameter, list[str]]

    @classmethod
    def read(cls, saved: Saved, key: str, *, cpu: bool = False) -> Self:
        header = codec.decode(saved.value((key,)), saved.path, cpu=cpu)
        fields: dict[Parameter, list[str]] = {}
        for name in (*saved.tensors, *saved.values):
            if name[0] == key and len(name) == 4:
                fields.setdefault((name[1], name[2]), []).append(name[3])
        with parsing(saved.path):
            pairs = [
                (dict(group), _pairs(names))
                for group, names in zip(header["groups"], header["parameters"], strict=True)
            ]
            groups, parameters = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            return cls(
                header["class"],
                groups,
                parameters,
                set(_pairs(header["frozen"])),
                dict(header["other"]),
                fields,
            )


def _pairs(names: list[str]) -> list[Parameter]:
    return list(zip(names[::2], names[1::2], strict=True))


def plan_restore(plan: Plan, key: str, optimizer: Optimizer, owners: Owners) -> None:
    stored = StoredOptimizer.read(plan.saved, key)
    if stored.class_name not in (None, class_name(optimizer)):
        plan.mismatch("another kind of optimizer", f"{key} (saved {stored.class_name}, here {class_name(optimizer)})")
        return
    _OptimizerPlan(plan, key, optimizer, stored).build(owners.groups(key, optimizer))


class _OptimizerPlan:
    def __init__(self, plan: Plan, key: str, optimizer: Optimizer, stored: StoredOptimizer) -> None:
        self._plan, self._key, self._optimizer, self._stored = plan, key, optimizer, stored
        self._group_of = {name: number for number, names in enumerate(stored.parameters) for name in names}
        self._states: dict[Tensor, dict[str, Any]] = {}
        self._placed_scalars: list[tuple[Tensor, Tensor]] = []
        self._bindings: Mapping[Parameter, Any] | None = None

    def build(self, groups: list[list[tuple[Tensor, list[Member]]]]) -> None:
        take_groups = self._compare_groups(groups)
        for number, group in enumerate(groups):
            fields = self._optimizer.param_groups[number] | (self._stored.groups[number] if take_groups else {})
            for owner, members in group:
                if any(self._name(member) in self._group_of for member in members):
                    self._plan_owner(owner, members, fields)
        self._plan.finishers.append(functools.partial(self._install, take_groups))

    def _name(self, member: Member) -> Parameter:
        """A tied parameter may have been saved under any of its names."""
        names = [(member.key, name) for name in member.names]
        return next((name for name in names if name in self._group_of), names[0])

    def _compare_groups(self, groups: list[list[tuple[Tensor, list[Member]]]]) -> bool:
        """Report differences in what is trained, and return whether the groups' fields carry over."""
        plan, key, stored = self._plan, self._key, self._stored
        # Freezing for a moment, as GANs do, leaves a parameter its state.
        trained = {name for name in self._group_of if name not in stored.frozen or name in stored.fields}
        live = {
            self._name(member): (number, owner.requires_grad)
            for number, group in enumerate(groups)
            for owner, members in group
            for member in members
        }
        for name in self._group_of:
            if name in trained and (name not in live or not (live[name][1] or name in stored.frozen)):
                plan.mismatch(f"trained by {key} at the save, but not here", spell(name))
        moved = []
        for name, (number, requires_grad) in live.items():
            if requires_grad and name not in trained:
                plan.mismatch(f"trained by {key} here, but not at the save", spell(name))
            elif name in trained and self._group_of[name] != number:
                moved.append(f"{spell(name)} (saved in group {self._group_of[name]}, here in {number})")
        if len(groups) != len(stored.groups):
            moved = [f"{len(stored.groups)} groups saved, {len(groups)} here"]
        for item in moved:
            plan.mismatch(f"the settings of {key}, whose parameters are grouped differently", item)
        if not moved:
            for was, now in zip(stored.groups, self._optimizer.param_groups, strict=True):
                for field in _VARIANTS:
                    if field in was and field in now and was[field] != now[field]:
                        plan.note(f"{key} took a saved setting", f"{field}={was[field]} in place of {now[field]}")
        return not moved

    def _plan_owner(self, owner: Tensor, members: list[Member], group: Mapping[str, Any]) -> None:
        plan = self._plan
        flattened = members[0].offset is not None
        if flattened and owner.numel() == 0:
            # FSDP1 gives it no gradient on this rank, so state here would only go stale.
            self._states[owner] = {}
            return
        holders: dict[str, list[tuple[Member, Name]]] = {}
        for member in members:
            name = self._name(member)
            for field in self._stored.fields.get(name, ()):
                holders.setdefault(field, []).append((member, (self._key, *name, field)))
        if holders and not self._is_bound_here(members):
            for member in members:
                if self._name(member) not in self._stored.fields and member.shard.tensor.numel():
                    plan.note(f"no state in {self._key}, so zeros in their FSDP1 unit's", spell(parameter_of(member)))
        existing = self._optimizer.state.get(owner, {})
        reads_before, state = len(plan.reads), {}
        try:
            for field, held in holders.items():
                if not all(plan.agrees(name) for _, name in held):
                    raise _Unfit
                state[field] = self._plan_field(owner, members, held, existing.get(field), group)
        except _Unfit:
            del plan.reads[reads_before:]
        else:
            self._states[owner] = {field: item for field, item in state.items() if item is not _ABSENT}

    def _plan_field(
        self,
        owner: Tensor,
        members: list[Member],
        held: list[tuple[Member, Name]],
        existing: Any,
        group: Mapping[str, Any],
    ) -> Any:
        plan, name = self._plan, held[0][1]
        infos = [plan.saved.tensors.get(other) for _, other in held]
        if len({info and (info.role, info.dtype) for info in infos}) > 1:
            raise self._unfit("of different types within one FSDP1 unit", name)
        info = infos[0]
        if info is None:
            return self._plan_value(members, held)
        if info.role is Role.BOUND:
            return self._plan_bound(owner, members, name, existing)
        if info.role is Role.SCALAR:
            on_device = info.device != "cpu" or group.get("fused") or group.get("capturable")
            return self._plan_scalar(held, existing, owner.device if on_device else torch.device("cpu"))
        if members[0].offset is not None and (info.role is Role.DERIVED or mixes_elements(self._optimizer)):
            raise self._unfit(
                "about the whole parameter, which FSDP1 has flattened; restore into FSDP2 or a plain model, "
                "or use a local save on this layout",
                name,
            )
        dtype = self._dtype_for(held[0][0], name)
        if info.role is Role.DERIVED:
            item = _reuse(existing, owner, info.shape, dtype)
            item = owner.new_zeros(info.shape, dtype=dtype).detach() if item is None else item
        else:
            item = _reuse(existing, owner, tuple(owner.shape), dtype) if len(held) == len(members) else None
            item = torch.zeros_like(owner, dtype=dtype).detach() if item is None else item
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

    def _dtype_for(self, member: Member, name: Name) -> torch.dtype:
        """State keeps its dtype, unless that was its parameter's, which has changed."""
        parameter = self._plan.saved.tensors.get(name[1:3])
        live = member.shard.tensor.dtype
        follows = parameter is not None and parameter.dtype == self._plan.saved.tensors[name].dtype != dtype_name(live)
        return live if follows else self._plan.dtype(name)

    def _plan_value(self, members: list[Member], held: list[tuple[Member, Name]]) -> Any:
        plan, name = self._plan, held[0][1]
        if name in plan.saved.per_rank:
            if not self._is_bound_here(members):
                raise self._unfit(_BOUND, name)
        elif len({plan.saved.value(other) for _, other in held}) > 1:
            raise self._unfit(
                "different within one FSDP1 unit, which can hold only one; pass use_orig_params=True", name
            )
        elif members[0].offset is not None and mixes_elements(self._optimizer) and not self._is_bound_here(members):
            raise self._unfit(_BOUND, name)
        return plan.value(name)

    def _plan_scalar(self, held: list[tuple[Member, Name]], existing: Any, device: torch.device) -> Tensor:
        plan, name = self._plan, held[0][1]
        probes = []
        for _, other in held:
            shape = plan.saved.tensors[other].shape
            probes.append(torch.empty(shape, dtype=plan.dtype(other), device="cpu"))
            plan.probes.append(Read(other, Shard(shape, Region.whole(shape), probes[-1])))

        def check() -> None:
            if any(not torch.equal(probe, probes[0]) for probe in probes[1:]):
                plan.refuse(
                    "different within one FSDP1 unit, which can hold only one; pass use_orig_params=True",
                    spell(name),
                )

        plan.checks.append(check)
        item = torch.empty_like(probes[0], device=device)
        if type(existing) is Tensor and (existing.shape, existing.dtype, existing.device) == (
            item.shape,
            item.dtype,
            item.device,
        ):
            item = existing
        self._placed_scalars.append((item, probes[0]))
        return item

    def _plan_bound(self, owner: Tensor, members: list[Member], name: Name, existing: Any) -> Any:
        region = self._plan.saved.own_region(name)
        if not self._is_bound_here(members):
            raise self._unfit(_BOUND, name)
        if region is None:
            return _ABSENT
        dtype = self._plan.dtype(name)
        if not (type(existing) is Tensor and existing.shape == region.sizes and existing.dtype == dtype):
            on_cpu = self._plan.saved.tensors[name].device == "cpu"
            existing = torch.empty(region.sizes, dtype=dtype, device="cpu" if on_cpu else owner.device)
        self._plan.reads.append(Read(name, Shard(region.sizes, region, existing.detach())))
        return existing

    def _is_bound_here(self, members: list[Member]) -> bool:
        """Whether this very rank saved bound state for this very shard."""
        if self._bindings is None:
            saved, name = self._plan.saved, binding_name(self._key)
            data = saved.rank_values(name, [self._plan.rank])[0] if saved.world_size == self._plan.world_size else None
            self._bindings = codec.decode(data, saved.path) if data else {}
        return self._bindings.get(parameter_of(members[0])) == binding(members)

    def _unfit(self, what: str, name: Name) -> "_Unfit":
        self._plan.mismatch(f"optimizer state {what}", spell(name))
        return _Unfit()

    def _install(self, take_groups: bool) -> None:
        optimizer = self._optimizer
        for item, value in self._placed_scalars:
            item.copy_(value)
        for owner, state in self._states.items():
            optimizer.state.pop(owner, None)
            if state:
                optimizer.state[owner] = state
        optimizer.state.update(self._stored.other)
        for group, fields in zip(optimizer.param_groups, self._stored.groups, strict=True) if take_groups else ():
            for field, value in fields.items():
                live = group.get(field)
                # A captured CUDA graph keeps reading the tensor that holds the learning rate.
                if (
                    isinstance(live, Tensor)
                    and isinstance(value, Tensor)
                    and (live.shape, live.dtype) == (value.shape, value.dtype)
                ):
                    live.copy_(value)
                else:
                    group[field] = value


class _Unfit(Exception):
    """A parameter's state cannot be restored, and the plan has been told why."""


_ABSENT = object()


def _reuse(existing: Any, owner: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor | None:
    """State that is already there is filled in place, so that a rollback needs no second copy."""
    fits = (
        isinstance(existing, Tensor)
        and isinstance(existing, DTensor) == isinstance(owner, DTensor)
        and (existing.shape, existing.dtype, existing.device) == (shape, dtype, owner.device)
    )
    return existing if fits else None
