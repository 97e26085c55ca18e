"""Wording a stall for people: the ranks that differ, the collective that they keep waiting, and the stacks."""

from collections import defaultdict
from collections.abc import Sequence

from ckpt_service.errors import name_ranks, name_ranks_on
from ckpt_service.protocol.coordinator.hangs.stall import Stall
from ckpt_service.protocol.messages.hangs import Condition, Look, Place
from ckpt_service.results import Hang, Stack

_MAX_RANKS = 8
_MAX_STACKS = 4
_CONDITIONS = {
    Condition.HOLDS_GIL: "holding the GIL",
    Condition.STOPPED: "stopped by a signal",
    Condition.UNSEEN: "out of our sight",
    Condition.SILENT: "not answering",
}
_PLACES = {
    Place.CHECKPOINTER: "in a save or a restore",
    Place.DATASET: "waiting for its dataset",
    Place.COMPILER: "compiling",
    Place.OUTSIDE: "outside the loop",
}


def hang_of(stall: Stall, hosts: Sequence[str], at: float, step: int, seconds: float) -> Hang:
    ranks = stall.suspects
    if len(stall.looks) == 1:
        ranks = [0]
    named = ranks[:_MAX_RANKS]
    cause = _cause(stall, ranks, hosts, step)
    return Hang(at, step, seconds, cause, named, _hosts_of(named, hosts), _collective(stall), _stacks(stall, hosts))


def _cause(stall: Stall, ranks: list[int], hosts: Sequence[str], step: int) -> str:
    if ranks:
        who = name_ranks_on(ranks, (hosts[rank] for rank in ranks))
    else:
        who = f"all {len(stall.looks)} ranks"
        ranks = list(range(len(stall.looks)))
    cause = f"{who} hung after step {step}"
    places = {(_doing(stall, rank), stall.looks[rank].own_frame) for rank in ranks}
    if len(places) > 1:
        return f"{cause}, in different places"
    doing, frame = places.pop()
    if not frame:
        return f"{cause}, {doing}"
    return f"{cause}, {doing} at {frame}"


def _doing(stall: Stall, rank: int) -> str:
    look = stall.looks[rank]
    if doing := _CONDITIONS.get(look.condition) or _PLACES.get(look.place):
        return doing
    if look.is_waiting:
        return "waiting in a collective"
    if look.is_in_kernel:
        return "waiting in the kernel"
    if rank in stall.busy or not stall.still_s:
        return "busy"
    return "idle"


def _stacks(stall: Stall, hosts: Sequence[str]) -> list[Stack]:
    """Group the ranks. The suspects come first, and the last place is kept for the largest group of the others."""
    suspects = set(stall.suspects)
    groups = defaultdict(list)
    for rank, look in enumerate(stall.looks):
        groups[rank in suspects, look.digest, _doing(stall, rank)].append(rank)
    by_size = sorted(groups.values(), key=len, reverse=True)
    odd = [ranks for ranks in by_size if ranks[0] in suspects]
    others = [ranks for ranks in by_size if ranks[0] not in suspects]
    stacks = []
    for ranks in (odd[: _MAX_STACKS - 1] + others)[:_MAX_STACKS]:
        named = ranks[:_MAX_RANKS]
        frames = list(stall.looks[ranks[0]].frames)
        stacks.append(Stack(len(ranks), named, _hosts_of(named, hosts), _doing(stall, ranks[0]), frames))
    return stacks


def _collective(stall: Stall) -> str:
    """Name the collective that a suspect has not entered, or else the one in which most ranks wait."""
    waiting = defaultdict(list)
    for rank, look in enumerate(stall.looks):
        for one in look.collectives:
            if one.awaited_number:
                waiting[one.group, one.awaited_number, one.awaited].append(rank)
    if not waiting:
        return ""
    first_suspects = [stall.looks[rank] for rank in stall.suspects[:1]]

    def weight(key: tuple[str, int, str]) -> tuple[bool, int]:
        return any(_is_absent(look, key[0], key[1]) for look in first_suspects), len(waiting[key])

    group, number, name = max(waiting, key=weight)
    text = f"{name} number {number} of {group} is awaited by {name_ranks(waiting[group, number, name])}"
    if absent := [rank for rank, look in enumerate(stall.looks) if _is_absent(look, group, number)]:
        text += f", and was never entered by {name_ranks(absent)}"
    return text


def _is_absent(look: Look, group: str, number: int) -> bool:
    return any(one.group == group and one.entered < number for one in look.collectives)


def _hosts_of(ranks: Sequence[int], hosts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(hosts[rank] for rank in ranks))
