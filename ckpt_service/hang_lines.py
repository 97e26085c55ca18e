"""A hang's details as lines of text, which the log, `status` and the report share."""

from ckpt_service.errors import name_ranks_on
from ckpt_service.results import Hang


def hang_lines(hang: Hang) -> list[str]:
    lines = []
    if hang.collective:
        lines.append(hang.collective)
    for stack in hang.stacks:
        who = name_ranks_on(stack.ranks, stack.hosts)
        if more := stack.count - len(stack.ranks):
            who += f", and {more:,} more"
        lines.append(f"{who}: {stack.doing}")
        lines += [f"    {frame}" for frame in stack.frames]
    return lines
