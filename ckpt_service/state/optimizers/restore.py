"""Restoring an optimizer. Its state is allocated from the checkpoint's keys: no step is ever run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ckpt_service.format import Name, Region, Role, Saved, Shape, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.state import codec
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.optimizers.describe import binding, binding_name, class_name, mixes_elements
from ckpt_service.state.optimizers.owners import Owners, Parameter, parameter_of
from ckpt_service.state.pieces import Shard, dtype_name, is_like
from ckpt_service.state.restore_plan import Read, RestorePlan

# These choose kernels or the algorithm, so a change is worth a note.
_VARIANTS = ("fused", "foreach", "capturable", "decoupled_weight_decay")
# Which of these settings an optimizer has tells its family, where a checkpoint does not name its class.
_TELLING = frozenset({"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "momentum_decay", "d", "ns_steps"})
_MIXED = "different within one FSDP1 unit, which can hold only one; pass use_orig_params=True"
_BOUND = "bound to the shards that it was saved from, so only a local save on that very layout can restore it"


@dataclass(frozen=True)
class StoredOptimizer:
    """What a checkpoint says about the optimizer under one key."""

    class_name: str | None
    groups: list[dict[str, Any]]
    parameters: list[list[Parameter]]
    frozen: set[Parameter] | None  # None if the format does not say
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
                None if header["frozen"] is None else set(_pairs(header["frozen"])),
                dict(header["other"]),
                fields,
            )


def _pairs(names: list[str]) -> list[Parameter]:
    if type(names) is not list or not all(type(name) is str for name in names):
        raise ValueError("an optimizer's parameters are not a list of names")
    return list(zip(names[::2], names[1::2], strict=True))


def plan_restore(plan: RestorePlan, key: str, optimizer: Optimizer, owners: Owners) -> None:
    stored = StoredOptimizer.read(plan.saved, key)
    if stored.class_name not in (None, class_name(optimizer)):
        plan.mismatch("another kind of optimizer", f"{key} (saved {stored.class_name}, here {class_name(optimizer)})")
        return
    was, now = (sorted(_TELLING & groups[0].keys()) for groups in (stored.groups or [{}], optimizer.param_groups))
    if stored.class_name is None and was != now:
        plan.mismatch("another kind of optimizer", f"{key} (saved with {was}, but {class_name(optimizer)} has {now})")
        return
    _OptimizerPlan(plan, key, optimizer, stored).build(owners.groups(key, optimizer))


class _OptimizerPlan:
    def __init__(self, plan: RestorePlan, key: str, optimizer: Optimizer, stored: StoredOptimizer) -> None:
        self._plan, self._key, self._optimizer, self._stored = plan, key, optimizer, stored
        self._group_of = {name: number for number, names in enumerate(stored.parameters) for name in names}
        self._states: dict[Tensor, dict[str, Any]] = {}
        self._placed_scalars: list[tuple[Tensor, Tensor]] = []
        self._bindings: Mapping[Parameter, Any] | None = None

    def build(self, groups: list[list[tuple[Tensor, list[ModuleTensor]]]]) -> None:
        settings = self._compare_groups(groups)
        for group, live, saved in zip(groups, self._optimizer.param_groups, settings, strict=True):
            for owner, members in group:
                if any(self._name(member) in self._group_of for member in members):
                    self._plan_owner(owner, members, live | saved)
        self._plan.finishers.append(functools.partial(self._install, settings))

    def _name(self, member: ModuleTensor) -> Parameter:
        """Find the name that a parameter was saved under. A tied one has several."""
        names = [(member.key, name) for name in member.names]
        return next((name for name in names if name in self._group_of), names[0])

    def _compare_groups(self, groups: list[list[tuple[Tensor, list[ModuleTensor]]]]) -> list[dict[str, Any]]:
        """Report differences in what is trained, and return the settings that each group takes."""
        plan, key, stored = self._plan, self._key, self._stored
        live = {
            self._name(member): owner.requires_grad
            for group in groups
            for owner, members in group
            for member in members
        }
        frozen = stored.frozen
        if frozen is None:
            frozen = {name for name in self._group_of if name not in stored.fields and not live.get(name)}
        # Freezing for a moment, as GANs do, leaves a parameter its state.
        trained = {name for name in self._group_of if name not in frozen or name in stored.fields}
        for name in self._group_of:
            if name in trained and (name not in live or not (live[name] or name in frozen)):
                plan.mismatch(f"trained by {key} at the save, but not here", format_name(name))
        for name, requires_grad in live.items():
            if requires_grad and name not in trained:
                plan.mismatch(f"trained by {key} here, but not at the save", format_name(name))
        names = [[self._name(member) for _, members in group for member in members] for group in groups]
        return [
            self._settings_for(at, {self._group_of[name] for name in held if name in trained})
            for at, held in enumerate(names)
        ]

    def _settings_for(self, number: int, sources: set[int]) -> dict[str, Any]:
        """Choose the settings of group `number`, from the saved groups that its parameters were in."""
        plan, key, saved = self._plan, self._key, self._stored.groups
        found = [saved[source] for source in sorted(sources or {number}) if source < len(saved)]
        origin = f"group {number} has parameters of the saved groups {sorted(sources)}"
        if len({codec.encode(sorted(group.items(), key=lambda item: str(item[0])), (key,)) for group in found}) > 1:
            plan.mismatch(f"the settings of {key}, whose parameters are grouped differently", origin)
            return {}
        if sources - {number}:
            plan.note(f"the parameters of {key} are grouped differently, and keep their settings", origin)
        settings, live = dict(found[0]) if found else {}, self._optimizer.param_groups[number]
        for field in _VARIANTS:
            if field in settings and field in live and settings[field] != live[field]:
                plan.note(f"{key} took a saved setting", f"{field}={settings[field]} in place of {live[field]}")
        # A scheduler changes a tensor in place, so groups must not share one.
        return {field: item.clone() if isinstance(item, Tensor) else item for field, item in settings.items()}

    def _plan_owner(self, owner: Tensor, members: list[ModuleTensor], group: Mapping[str, Any]) -> None:
        plan = self._plan
        flattened = members[0].offset is not None
        if flattened and owner.numel() == 0:
            # FSDP1 gives it no gradient on this rank, so state here would only go stale.
            self._states[owner] = {}
            return
        holders: dict[str, list[tuple[ModuleTensor, Name]]] = {}
        for member in members:
            name = self._name(member)
            for field in self._stored.fields.get(name, ()):
                holders.setdefault(field, []).append((member, (self._key, *name, field)))
        if holders and not self._is_bound_here(members):
            for member in members:
                if self._name(member) not in self._stored.fields and member.shard.tensor.numel():
                    plan.note(
                        f"no state in {self._key}, so zeros in their FSDP1 unit's", format_name(parameter_of(member))
                    )
        existing = self._optimizer.state.get(owner, {})
        reads_before, state = len(plan.reads), {}
        try:
            for field, held in holders.items():
                if not all(plan.agrees(name) for _, name in held):
                    raise _Unfit
                state[field] = self._plan_field(owner, members, held, self._if_free(existing.get(field)), group)
        except _Unfit:
            del plan.reads[reads_before:]
        else:
            self._states[owner] = {field: item for field, item in state.items() if item is not _ABSENT}

    def _if_free(self, item: Any) -> Tensor | None:
        is_dense = isinstance(item, Tensor) and item.layout is torch.strided
        return item if is_dense and self._plan.claim(item) else None

    def _plan_field(
        self,
        owner: Tensor,
        members: list[ModuleTensor],
        held: list[tuple[ModuleTensor, Name]],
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
            item = owner.new_empty(info.shape, dtype=dtype).detach() if item is None else item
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

    def _dtype_for(self, member: ModuleTensor, name: Name) -> torch.dtype:
        """State keeps its dtype, unless that was its parameter's, which has changed."""
        parameter = self._plan.saved.tensors.get(name[1:3])
        live = member.shard.tensor.dtype
        follows = parameter is not None and parameter.dtype == self._plan.saved.tensors[name].dtype != dtype_name(live)
        return live if follows else self._plan.dtype(name)

    def _plan_value(self, members: list[ModuleTensor], held: list[tuple[ModuleTensor, Name]]) -> Any:
        plan, name = self._plan, held[0][1]
        if name in plan.saved.per_rank:
            if not self._is_bound_here(members):
                raise self._unfit(_BOUND, name)
        elif len({plan.saved.value(other) for _, other in held}) > 1:
            raise self._unfit(_MIXED, name)
        elif members[0].offset is not None and mixes_elements(self._optimizer) and not self._is_bound_here(members):
            raise self._unfit(_BOUND, name)
        return plan.value(name)

    def _plan_scalar(self, held: list[tuple[ModuleTensor, Name]], existing: Any, device: torch.device) -> Tensor:
        plan, name = self._plan, held[0][1]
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

    def _plan_bound(self, owner: Tensor, members: list[ModuleTensor], name: Name, existing: Any) -> Any:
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

    def _is_bound_here(self, members: list[ModuleTensor]) -> bool:
        """Whether this very rank saved bound state for this very shard."""
        if self._bindings is None:
            saved, name = self._plan.saved, binding_name(self._key)
            data = saved.rank_values(name, [self._plan.rank])[0] if saved.world_size == self._plan.world_size else None
            self._bindings = codec.decode(data, saved.path) if data else {}
        return self._bindings.get(parameter_of(members[0])) == binding(members)

    def _unfit(self, what: str, name: Name) -> "_Unfit":
        self._plan.mismatch(f"optimizer state {what}", format_name(name))
        return _Unfit()

    def _install(self, settings: list[dict[str, Any]]) -> None:
        optimizer = self._optimizer
        for item, value in self._placed_scalars:
            item.copy_(value)
        for owner, state in self._states.items():
            optimizer.state.pop(owner, None)
            if state:
                optimizer.state[owner] = state
        optimizer.state.update(self._stored.other)
        written: set[int] = set()
        for group, fields in zip(optimizer.param_groups, settings, strict=True):
            for field, value in fields.items():
                live: Any = group.get(field)
                # A captured CUDA graph keeps reading the tensor that holds the learning rate. Groups may share it.
                if is_like(live, value) and (id(live) not in written or torch.equal(live.cpu(), value.cpu())):
                    live.copy_(value)
                    written.add(id(live))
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
