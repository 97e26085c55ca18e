"""How often `Rollback` misses a spike, and how often it sees one where there is none, on the curves of loss_curves.py.

python benchmarks/spikes.py curves.jsonl

Beside the defaults and their neighbours stands a common rule: a loss of more than 1.5 times the mean of the last 50.
"""

import argparse
import json
import statistics
from collections import Counter
from pathlib import Path

from ckpt_service import Rollback
from ckpt_service.rank.rolling_back.spikes import SpikeJudge

# What a burst has left of harm, as the share by which the loss on held-out text is above the clean run's.
HARMFUL = 0.10
ABSORBED = 0.02


def ours(**options):
    rollback = Rollback(metric="loss", **options)

    def alarms(losses):
        """Yield each alarm's step, and the last step that it would go back to. It then learns anew."""
        judge = SpikeJudge(rollback)
        for step, loss in enumerate(losses, 1):
            if judge.is_spike(step, loss):
                yield step, judge.baseline.last_step_before_rise
                judge = SpikeJudge(rollback)

    return alarms


def by_ratio(losses):
    quiet_until = 20
    for step, loss in enumerate(losses, 1):
        if step > quiet_until and not loss < 1.5 * statistics.fmean(losses[max(0, step - 51) : step - 1]):
            yield step, step - 2
            quiet_until = step + 20


def kind_of(episode):
    harm = episode["held_out"] / episode["clean_held_out"] - 1
    if harm < ABSORBED:
        return "absorbed"
    if harm < HARMFUL:
        return "slight"
    return "harmful"


def measure(alarms, runs):
    counts = Counter()
    for run in runs:
        order = "shuffled" if run["shuffles"] else "in order"
        counts[f"steps {order}"] += len(run["losses"])
        counts[f"false {order}"] += len(list(alarms(run["losses"])))
        for episode in run["episodes"]:
            start = episode["start"]
            found = [alarm for alarm in alarms(run["losses"][: start - 1] + episode["losses"]) if alarm[0] >= start]
            kind = kind_of(episode)
            counts[kind] += 1
            counts[f"{kind} found"] += bool(found)
            counts[f"{kind} {order}"] += 1
            counts[f"{kind} {order} found"] += bool(found)
            counts["found"] += bool(found)
            counts["too late a target"] += bool(found) and found[0][1] >= start
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("curves", type=Path)
    runs = [json.loads(line) for line in parser.parse_args().curves.read_text().splitlines()]
    default = Rollback()
    rules = {
        "defaults": ours(),
        f"threshold={default.threshold - 2}": ours(threshold=default.threshold - 2),
        f"threshold={default.threshold + 2}": ours(threshold=default.threshold + 2),
        f"patience={default.patience // 2}": ours(patience=default.patience // 2),
        f"patience={default.patience * 2}": ours(patience=default.patience * 2),
        "1.5 times the mean": by_ratio,
    }
    for name, alarms in rules.items():
        counts = measure(alarms, runs)
        kinds = "harmful shuffled", "harmful in order", "slight", "absorbed"
        found = [f"{kind} {counts[f'{kind} found']}/{counts[kind]}" for kind in kinds]
        false = [f"{counts[f'false {order}']}/{counts[f'steps {order}']} {order}" for order in ("shuffled", "in order")]
        print(
            f"{name}: alarms after bursts: {', '.join(found)}; in clean steps: {', '.join(false)}; "
            f"targets after the first poisoned batch: {counts['too late a target']}/{counts['found']}"
        )


if __name__ == "__main__":
    main()
