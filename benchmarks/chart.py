"""Draw the chart of docs/performance.md from the figures there.

python benchmarks/chart.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
OURS = "ckpt-service"
SAVERS = ("The bare copy", OURS, "torch_checkpointing", "DCP, tuned")
LOST_NODE = "One node of three is lost, and the job shrinks"
# Each panel's title and unit, and for each of its bars the name, and the row and the column of its figure.
PANELS = [
    ("Training lost while the state is copied\nLlama, 13 GB, H200", "ms", [(name, name, 0) for name in SAVERS]),
    ("The same for a mixture of experts\n13 GB, H200", "ms", [(name, name, 1) for name in SAVERS]),
    ("A restore\nLlama, 13 GB, H200", "s", [(OURS, "Our restore", 0), ("dcp.load", "`dcp.load`", 0)]),
    (
        "Going on after a lost node\nA small model, CPUs",
        "s",
        [(OURS, LOST_NODE, 0), ("Ray Train with DCP", LOST_NODE, 1)],
    ),
]


def figure_at(row, column):
    """Read it from the first table that has the row."""
    cells = re.search(rf"(?m)^\| {re.escape(row)} \|(.*)\|$", (DOCS / "performance.md").read_text())[1]
    return float(re.search(r"-?\d[\d.]*", cells.split("|")[column])[0])


def draw(axes, title, unit, bars):
    values = [figure_at(row, column) for _, row, column in bars]
    for at, ((name, _, _), value) in enumerate(zip(bars, values, strict=True)):
        color = "#1f6feb" if name == OURS else "#9aa4af"
        drawn = axes.barh(-at, max(value, 0), 0.42, color=color)
        axes.bar_label(drawn, [f"{value:g} {unit}"], padding=4)
        axes.text(0, 0.28 - at, name, fontsize=9)
    axes.set(xlim=(0, 1.3 * max(values)), ylim=(0.7 - len(bars), 0.7))
    axes.set_title(title, loc="left", fontsize=10)
    axes.axis("off")


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    figure, all_axes = plt.subplots(2, 2, figsize=(8, 4.4), layout="tight", height_ratios=(2, 1))
    for axes, panel in zip(all_axes.flat, PANELS, strict=True):
        draw(axes, *panel)
    figure.savefig(DOCS / "headline.svg", metadata={"Date": None})
