"""Values whose tensors are lifted out as pieces, so that they are copied in the background and can be resharded.

The piece of the value `name` that lies at some path in it is called `(*name, label)`, where the label spells that path.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ckpt_service.format import Name, Region, Role, format_name
from ckpt_service.format.envelope import parsing
from ckpt_service.format.values import Path, Tagged
from ckpt_service.state.pieces import Agreement, Changes, Description, Shard, device_of_type, empty_in_order
from ckpt_service.state.restore_plan import Read, RestorePlan
from ckpt_service.state.sharding import dtensor
from ckpt_service.state.sharding.dtensor import Locator, is_wrapper, lists_shards, plain
from ckpt_service.state.values.codec import add_value, form_of, in_form
from ckpt_service.state.values.instances import walk

UNFIT: Any = object()


def label_of(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def tensors_in(value: Any) -> dict[str, Tensor]:
    """Find the tensors in a value, under the labels that their pieces have."""
    return {label_of(path): item for path, item in walk(value) if isinstance(item, Tensor) and not is_wrapper(item)}


def add_lifted(
    description: Description,
    name: Name,
    value: Any,
    locator: Locator,
    role: Role,
    agreement: Agreement,
    changes: Changes = Changes.UNKNOWN,
    scope: int = 0,
) -> None:
    """Capture a value, and add its tensors as pieces. Those that are sharded keep their own agreement, or are free."""
    lifted: dict[Any, Tagged] = {}
    labels: set[str] = set()

    def lift(tensor: Tensor, path: Path) -> Tagged:
        if role is Role.BOUND and isinstance(tensor, DTensor):
            return Tagged("local", {"local": tensor.to_local()})
        label = label_of(path[len(name) :])
        is_sharded = isinstance(tensor, DTensor) or lists_shards(tensor)
        shards = locator.shards(tensor, (*name, label))
        local = shards[0].tensor
        # One tensor in two places, as in the state dict of a tied model, stays one tensor.
        same: Hashable
        if is_sharded or not local.numel():
            same = label
        else:
            same = (local.data_ptr(), local.dtype, local.shape, local.stride(), local.is_conj())
        if same not in lifted:
            while label in labels:
                label += "'"
            labels.add(label)
            stored = [bound_shard(local)] if role is Role.BOUND else shards
            for shard in stored:
                if is_sharded and (agreement is not Agreement.FREE or shard.agreement is Agreement.TRUSTED):
                    description.add((*name, label), role, shard, shard.agreement, changes)
                else:
                    description.add((*name, label), role, shard, agreement, changes)
            description.has_repeats |= len(shards) > 1
            spread: Any = is_sharded
            if isinstance(tensor, DTensor):
                spread = dtensor.spread_of(tensor)
            lifted[same] = Tagged("piece", {"label": label, "form": form_of(tensor), "spread": spread})
        return lifted[same]

    add_value(description, name, value, name, agreement, lift, scope)


def bound_shard(local: Tensor) -> Shard:
    """It is part of no larger tensor. Its region, which each rank has its own of, gives its shape."""
    return Shard((), Region.whole(tuple(local.shape)), local, 1)


def plan_lifted(
    plan: RestorePlan,
    name: Name,
    live: Callable[[], Any],
    in_place: Callable[[Tensor], bool] = lambda _: False,
    *,
    owner: Tensor | None = None,
    is_plain_data: bool = False,
) -> Any:
    """Build the value `name`, and plan the reads that fill its tensors. Returns UNFIT after reporting why it cannot be.

    `live` gives the present value. Its classes are used, and its tensors show the layout of the new ones, or are
    themselves filled where `in_place` allows. A DTensor that has none to go by is laid out like another in the state,
    or in plain data becomes whole. `owner` is the parameter that the value is about.
    """
    live = functools.cache(live)
    builder = _Builder(plan, name, functools.cache(lambda: tensors_in(live())), in_place, owner, is_plain_data)
    reads_before = len(plan.reads)
    value = plan.value(name, {"piece": builder.piece, "local": builder.local}, live, UNFIT)
    if value is UNFIT or not builder.fits:
        del plan.reads[reads_before:]
        return UNFIT
    return value


class _Builder:
    def __init__(
        self,
        plan: RestorePlan,
        name: Name,
        templates: Callable[[], dict[str, Tensor]],
        in_place: Callable[[Tensor], bool],
        owner: Tensor | None,
        is_plain_data: bool,
    ) -> None:
        self._plan = plan
        self._name = name
        self._templates = templates
        self._in_place = in_place
        self._owner = owner
        self._is_plain_data = is_plain_data
        self._targets: dict[str, Tensor] = {}
        self.fits = True

    def piece(self, label: str, form: str, spread: Any) -> Tensor:
        plan = self._plan
        name = (*self._name, label)
        if label in self._targets:
            return self._targets[label]
        with parsing(plan.saved.path):
            is_bound = plan.saved.tensors[name].role is Role.BOUND
        if is_bound:
            target = read_bound(plan, name, None, self._device(name))
        else:
            target = self._target(name, form, spread, self._templates().get(label))
            self.fits &= all([plan.fill(name, shard) for shard in plan.locator.shards(target, name)])
        self._targets[label] = target
        return target

    def local(self, local: Any) -> Any:
        is_built = isinstance(local, Tensor) and isinstance(self._owner, DTensor)
        if not is_built:
            return local
        return dtensor.around(local, self._owner)

    def _target(self, name: Name, form: str, spread: Any, live: Tensor | None) -> Tensor:
        plan = self._plan
        stored = self._plan.saved.tensors[name]
        dtype = self._plan.dtype(name)
        if live is not None and lists_shards(live):
            return live
        if live is not None and not live.is_meta:
            # An optimizer or a mesh depends on these, so they cannot be swapped for what was saved.
            fixed = (live.requires_grad and live.is_leaf) or isinstance(live, DTensor)
            if (fixed or (live.shape == stored.shape and live.dtype == dtype)) and self._in_place(live):
                return live
            # It follows a weight that has been resized, as a moving average does. Other tensors take the saved size.
            follows = (stored.shape, tuple(live.shape)) in plan.resized
            if follows or (plan.resize and isinstance(live, DTensor) and live.shape != stored.shape):
                return in_form(live.detach().to(dtype, copy=True), form)
            if isinstance(live, DTensor):
                return in_form(torch.empty_like(live, dtype=dtype).detach(), form)
            if plan.resize and live.shape != stored.shape:
                plan.note(
                    "given their saved size, since no restored weight has changed as they have", format_name(name)
                )
            elif self._is_plain_data and not name[1]:
                plan.note("replaced in the state, since it had another shape or dtype, or shared its memory", name[0])
        elif spread:
            if (found := self._spread_out(name, spread, dtype)) is not None:
                return in_form(found, form)
            what = "saved as a DTensor, and restored whole since there is none here to take its layout from"
            plan.note(what, format_name(name))
        if live is None or live.is_meta:
            device = self._device(name)
        else:
            device = live.device
        return in_form(empty_in_order(stored.shape, stored.order, dtype, device), form)

    def _spread_out(self, name: Name, spread: Any, dtype: torch.dtype) -> Tensor | None:
        plan = self._plan
        others: list[Tensor] = []
        if not self._is_plain_data:
            others = [*plan.live_tensors(), *self._templates().values()]
        if self._owner is not None:
            others = [self._owner]
        with parsing(plan.saved.path):
            choices = dtensor.like_others(plan.saved.tensors[name].shape, dtype, spread, others)
        if len(choices) > 1:
            plan.mismatch(
                "saved as a DTensor, and those of its shape here are laid out in several ways", format_name(name)
            )
            self.fits = False
        if not choices:
            return None
        return choices[0]()

    def _device(self, name: Name) -> torch.device:
        kind = self._plan.saved.tensors[name].device
        owner = self._owner
        if owner is None or kind == "cpu":
            return device_of_type(kind)
        return owner.device


def read_bound(plan: RestorePlan, name: Name, existing: Any, device: torch.device) -> Tensor:
    """Plan to read what this very rank stored under `name`, into `existing` if that fits."""
    with parsing(plan.saved.path):
        if (region := plan.saved.own_region(name)) is None:
            raise ValueError(f"this rank has no piece of {format_name(name)}")
    dtype = plan.dtype(name)
    if not (type(existing) is Tensor and existing.shape == region.sizes and existing.dtype == dtype):
        existing = torch.empty(region.sizes, dtype=dtype, device=device)
    plan.reads.append(Read(name, Shard(region.sizes, region, plain(existing, name))))
    return existing
