"""A snapshot at every step beside a bare copy at every step, for compare.py."""

import operator
import statistics

import lost_time

# Snapshots take turns in so many sets of buffers. The first in each builds its graphs, and finds its pages cold.
BUFFER_SETS = 3
RESTORES = 5


def compare(workload, ours, bare, rounds):
    """Yield a name and figures for what each loses a step, and for the difference. `bare` is None without a GPU."""
    taken = []

    def with_snapshot():
        ours.ckpt.step(lost_time.next_number())
        workload.step()
        taken.append(ours.ckpt._rank.saver.last.ticket is not None)

    def with_bare_copy():
        bare.start(lost_time.next_number())
        workload.step(bare.before_update)

    workload.timed(2)
    for _ in range(BUFFER_SETS):
        with_snapshot()
        workload.timed(2)
    steps = {ours.name: with_snapshot}
    if bare:
        steps[bare.name] = with_bare_copy
    lost = lost_time.at_every_step(workload, steps, rounds)
    if bare:
        lost["the difference"] = list(map(operator.sub, lost[ours.name], lost[bare.name]))
    for name, values in lost.items():
        mean, interval = lost_time.mean_and_interval(values)
        yield name, {"step_ms": 1000 * workload.step_s, "rounds": rounds, "lost_ms": mean, "interval_ms": interval}
    workload.timed(2)  # so that the last is not skipped
    workload.remember()
    with_snapshot()
    yield ours.name, {"skipped": taken.count(False), "restore_s": _restore_s(workload, ours)}


def _restore_s(workload, ours):
    def restore():
        assert ours.ckpt.restore().tier == "memory"

    return statistics.median(workload.restored_s(restore) for _ in range(RESTORES))
