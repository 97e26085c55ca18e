"""Training time lost to a checkpoint.

A window starts with a save and lasts, in whole steps, until the save is durable. A control window of as many steps
comes before or after it, by turns. The difference is what the save cost. A long window gathers much noise, so the steps
that copy the state to the host are also given by themselves. Stderr gets the time of every step.
"""

import gc
import itertools
import math
import statistics
import sys
import time
from collections import deque

# Student's t for a 95% interval, by degrees of freedom. The next lower entry is used between them.
T95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 19: 2.09}
# Slower than any bus that the benchmarks have met, so that the steps that copy are not counted too few.
COPY_BYTES_PER_S = 40e9
CONTROL = "control"
_numbers = itertools.count(1)


def mean_and_interval(values):
    t = T95[max(degrees for degrees in T95 if degrees < len(values))]
    return statistics.mean(values), t * statistics.stdev(values) / math.sqrt(len(values))


def next_number():
    return next(_numbers)


def quiet_collector():
    """Training sets off a full collection of 0.4 s about once a minute, which would swamp either kind of window."""
    gc.collect()
    gc.freeze()


def save_window(workload, contender, at_least=0):
    """Returns the seconds of each step, those in the call to save, and those until it was seen to be durable."""
    workload.remember()
    step_ends = [time.perf_counter()]
    durable_s = None
    contender.start(next_number())
    call_s = time.perf_counter() - step_ends[0]
    while durable_s is None or len(step_ends) <= at_least:
        workload.step(contender.before_update)
        if durable_s is None and contender.done():
            durable_s = time.perf_counter() - step_ends[0]
        step_ends.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(step_ends)], call_s, durable_s


def first_save(workload, build, warm_s):
    """Returns the contender, and what is lost from when it is built until a save `warm_s` later is durable."""
    count = math.ceil(warm_s / workload.step_s)
    quiet_collector()
    control = [workload.timed(1) for _ in range(max(4, count // 2))]
    contender = build()
    warming = [workload.timed(1) for _ in range(count)]
    saving, _, _ = save_window(workload, contender)
    control += [workload.timed(1) for _ in range(max(4, count // 2))]
    _log(contender.name, warming=warming, first=saving, control=control)
    parts = {"warming_ms": warming, "first_save_ms": saving, "both_ms": warming + saving}
    # With one window only, a single slow control step must not count in a contender's favour.
    step_s = statistics.median(control)
    return contender, {key: 1000 * (sum(times) - len(times) * step_s) for key, times in parts.items()}


def series(workload, contender, pairs):
    """Call when it has one checkpoint. It has one afterwards too."""
    windows = []
    steps = 0
    copying = math.ceil(workload.nbytes / COPY_BYTES_PER_S / workload.step_s)
    quiet_collector()
    for number in range(pairs):
        contender.delete_beside(workload)
        # Whatever follows a deletion, or drifts, falls on both kinds of window alike.
        control = []
        if number % 2:
            control = [workload.timed(1) for _ in range(steps)]
        saving, call_s, durable_s = save_window(workload, contender, max(copying, len(control)))
        control += [workload.timed(1) for _ in range(len(saving) - len(control))]
        step_s = statistics.median(control)
        if durable_s < step_s * 2:
            steps = len(saving)
        else:
            steps = math.ceil(durable_s / step_s)
        copying_s = sum(took_s - step_s for took_s in saving[:copying])
        windows.append((1000 * (sum(saving) - sum(control)), 1000 * copying_s, 1000 * call_s, durable_s, step_s))
        _log(contender.name, save=saving, control=control)
    lost, copies, calls, durable, steps_s = zip(*windows, strict=True)
    figures = {"step_ms": 1000 * statistics.median(steps_s), "pairs": pairs}
    figures["lost_ms"], figures["interval_ms"] = mean_and_interval(lost)
    figures["median_ms"] = statistics.median(lost)
    figures["copying_ms"], figures["copying_interval_ms"] = mean_and_interval(copies)
    return figures | {"call_ms": statistics.median(calls), "durable_s": statistics.median(durable)}


def at_every_step(workload, steps, rounds, length=3):
    """Time windows of each kind of step, and of plain steps, in an order that turns from round to round.

    `steps` has a function for each name. Returns, for each name, the milliseconds that it lost a step in each round.
    """
    order = deque([(CONTROL, workload.step), *steps.items()])
    lost = {name: [] for name in steps}
    quiet_collector()
    for _ in range(rounds):
        windows = {name: [_timed(step) for _ in range(length)] for name, step in order}
        for name in steps:
            lost[name].append(1000 * (sum(windows[name]) - sum(windows[CONTROL])) / length)
        _log("every step:", **windows)
        order.rotate()
    return lost


def _timed(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def _log(name, **windows):
    for label, times in windows.items():
        print(name, label, *(f"{1000 * seconds:.0f}" for seconds in times), file=sys.stderr)
