"""Non-persistent buffers, such as rotary tables. A model makes its own, so they are stored only to check those.

Of a large one, only a stretch from its middle is stored.
"""

import functools

import torch
from torch import Tensor

from ckpt_service.format import Name, Region, Role, format_name
from ckpt_service.state.modules.tree import ModuleTensor
from ckpt_service.state.pieces import Agreement, Description, Finite, Shard, bits_of
from ckpt_service.state.restore_plan import Read, RestorePlan

# These count elements, so that a cast does not change what is stored.
MAX_WHOLE_ELEMENTS = 16 << 10
_MIDDLE_ELEMENTS = 4 << 10
# Tables that are computed on two devices differ by less than this share.
_ROUNDING = 1e-4
_HALVES = torch.bfloat16, torch.float16


def describe(description: Description, member: ModuleTensor) -> None:
    if found := _stored_part(member):
        description.add(found[0], Role.TRANSIENT, found[1], Agreement.FREE, finite=Finite.NEVER)


def plan_restore(plan: RestorePlan, member: ModuleTensor) -> None:
    """Plan to compare a buffer with the saved one, and to do what `plan.buffers` says if they differ."""
    label = format_name((member.key, member.names[0]))
    found = _stored_part(member)
    if found is None or not _is_comparable(plan, *found):
        plan.note("non-persistent buffers left as they are, so initialise them after to_empty()", label)
        return
    name, live = found
    saved = torch.empty(live.shape, dtype=plan.dtype(name), device="cpu")
    plan.probes.append(Read(name, Shard(live.shape, live.region, saved)))

    def compare() -> None:
        present = live.tensor.cpu()
        # Mixed precision casts buffers at the first forward pass.
        if torch.equal(bits_of(present.to(saved.dtype)), bits_of(saved)):
            return
        is_whole = live is member.shard
        if plan.buffers == "saved" and is_whole:
            plan.finishers.append(functools.partial(live.tensor.copy_, saved))
            plan.note("non-persistent buffers given their saved values", label)
        elif plan.buffers == "live" or name not in plan.saved.constant or _differ_by_rounding(present, saved):
            plan.note("non-persistent buffers left as they are, though they differ from those at the save", label)
        else:
            if is_whole:
                remedy = "buffers='saved' to write the saved values, or "
                item = label
            else:
                remedy = ""
                item = f"{label} (too large to have been saved whole)"
            plan.mismatch(
                "non-persistent buffers that differ from the constant ones at the save. Initialise them after "
                f"to_empty(), or pass {remedy}buffers='live' to keep the model's",
                item,
            )

    plan.checks.append(compare)


def _stored_part(member: ModuleTensor) -> tuple[Name, Shard] | None:
    name = (member.key, member.names[0])
    shard = member.shard
    if shard.replicas is not None or member.is_opaque:
        return None
    if shard.tensor.numel() <= MAX_WHOLE_ELEMENTS:
        return name, shard
    if not shard.tensor.is_contiguous():
        return None
    count = _MIDDLE_ELEMENTS
    middle = shard.tensor.view(-1).narrow(0, (shard.tensor.numel() - count) // 2, count)
    return (*name, f"[middle of {shard.shape}]"), Shard((count,), Region.whole((count,)), middle, None, shard.source)


def _is_comparable(plan: RestorePlan, name: Name, live: Shard) -> bool:
    stored = plan.saved.tensors.get(name)
    if stored is None or stored.shape != live.shape:
        return False
    return name not in plan.saved.differing or plan.saved.own_region(name) == live.region


def _differ_by_rounding(present: Tensor, saved: Tensor) -> bool:
    if not all(one.is_floating_point() or one.is_complex() for one in (present, saved)):
        return False
    first = present.to(torch.complex128)
    second = saved.to(torch.complex128)
    if not (present.is_complex() or saved.is_complex()):
        first = first.real
        second = second.real
        for dtype in (present.dtype, *_HALVES):  # one of them may have passed through such a dtype
            if torch.equal(first.to(dtype).double(), second) or torch.equal(second.to(dtype).double(), first):
                return True
    share = max(_ROUNDING, torch.finfo(present.dtype).eps, torch.finfo(saved.dtype).eps)
    largest = second.abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(first, second, rtol=share, atol=_ROUNDING * largest, equal_nan=True)
