"""Checking the ranks of a restore as a whole: finding what the checkpoint has and none of them takes."""

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.protocol.messages.restoring import Leftover, PhaseReport
from ckpt_service.storage.run import Candidate


def judge_leftovers(candidate: Candidate | None, reports: list[PhaseReport]) -> list[str]:
    """Returns notes, or raises if the restore is strict."""
    found = _taken_by_none(reports)
    lines = [f"\n  {what}: {abbreviate(items, 20)}" for (what, is_mismatch), items in found.items() if is_mismatch]
    if lines and candidate and candidate.source.strict:
        raise MismatchError(
            f"{candidate.location.url} does not fit the state of any rank:{''.join(lines)}\n"
            "Pass only=[...] to choose state keys, or strict=False to leave the rest as it is."
        )
    notes = []
    for (what, is_mismatch), items in found.items():
        note = f"{what}: {', '.join(items)}"
        if is_mismatch:
            note = f"not restored, {note}"
        notes.append(note)
    return notes


def _taken_by_none(reports: list[PhaseReport]) -> dict[tuple[str, bool], list[str]]:
    """List the items by what they are, and by whether that is a mismatch."""
    by_key: dict[str, list[bytes]] = {}
    for report in reports:
        for key, encoded in (report.leftovers or {}).items():
            by_key.setdefault(key, []).append(encoded)
    found: dict[tuple[str, bool], list[str]] = {}
    for of_all_ranks in by_key.values():
        for leftover in Leftover.common(of_all_ranks):
            found.setdefault((leftover.what, leftover.is_mismatch), []).append(leftover.item)
    return found
