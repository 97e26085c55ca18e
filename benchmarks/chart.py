"""Draw a chart of the time lost to a checkpoint from the lines that compare.py prints.

python benchmarks/chart.py lines.jsonl lost-time.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"long step": "A step longer than the copy", "short step": "A step shorter than the copy"}


def draw(axes, title, rows):
    colours = ["#1f6feb" if row["name"].startswith("ckpt-service") else "#9aa4af" for row in rows]
    axes.barh(*([row[key] for row in rows] for key in ("name", "lost_ms")), color=colours)
    for at, row in enumerate(rows):
        lost, interval = row["lost_ms"], row["interval_ms"]
        axes.errorbar(lost, at, xerr=interval, color="#24292f", capsize=3)
        axes.text(1.15 * max(lost + interval, 1), at, f"{lost:,.0f}", va="center")
    axes.set(xscale="log", xlim=(1, 50_000))
    axes.set_title(title, loc="left")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main(source, target):
    rows = sorted(map(json.loads, Path(source).read_text().splitlines()), key=lambda row: row.get("lost_ms", 0))
    panels = {title: found for key, title in TITLES.items() if (found := [r for r in rows if r["measure"] == key])}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    figure, axes = plt.subplots(len(panels), figsize=(7, 0.6 + 1.8 * len(panels)), layout="tight", squeeze=False)
    for one, (title, found) in zip(axes[:, 0], panels.items(), strict=True):
        draw(one, title, found)
    axes[-1, 0].set_xlabel("Milliseconds lost to a checkpoint (95% intervals, log scale)")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
