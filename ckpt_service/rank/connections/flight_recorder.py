"""Which collectives this rank has entered, from the flight recorders of NCCL and gloo.

This touches the private interface of torch's process groups. A recorder that is off, or has changed, tells nothing.
"""

import json
from contextlib import suppress
from typing import Any

import torch

from ckpt_service.protocol.messages.hangs import Collectives

_DUMPS = "_dump_nccl_trace_json", "_dump_fr_trace_json"
_MAX_GROUPS = 32


def collectives() -> list[Collectives]:
    """Sum up each group that was used lately. It takes some tens of milliseconds, and makes no collective."""
    found = []
    for name in _DUMPS:
        with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            dump = getattr(torch._C._distributed_c10d, name)
            found += summarize(json.loads(dump(includeCollectives=True, onlyActive=False))["entries"])
    return found


def summarize(entries: list[dict[str, Any]]) -> list[Collectives]:
    by_group: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        name, _ = entry["process_group"]
        earlier = by_group.pop(name, [])
        if earlier and earlier[-1]["pg_id"] != entry["pg_id"]:
            earlier = []  # those are of a group that was aborted, whose name a new one has taken
        earlier.append(entry)
        by_group[name] = earlier
    return [_summary(own) for own in list(by_group.values())[-_MAX_GROUPS:]]


def _summary(entries: list[dict[str, Any]]) -> Collectives:
    last = entries[-1]
    name, description = last["process_group"]
    backend, _, _ = last["profiling_name"].partition(":")
    group = f"{backend} group {name}"
    if description not in ("", "undefined"):
        group += f" ({description})"
    summary = Collectives(group, last["collective_seq_id"], last["record_id"])
    if _has_ended(last):
        return summary
    # An entry that was never retired, and has later ones that were, holds nothing up.
    oldest = last
    for entry in reversed(entries):
        if _has_ended(entry):
            break
        oldest = entry
    summary = summary._replace(awaited=oldest["profiling_name"].rpartition(":")[2])
    if oldest["is_p2p"]:
        return summary
    return summary._replace(awaited_number=oldest["collective_seq_id"])


def _has_ended(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")
