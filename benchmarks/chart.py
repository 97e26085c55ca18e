"""Draw the README's chart from the figures in docs/performance.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# Each panel's title, unit and peer, and the start of the row that has our figure and the peer's.
PANELS = [
    (
        "Training lost to a checkpoint\nLoRA on a 7B model, H200",
        "ms",
        "dcp.async_save",
        "Training time lost to a scheduled",
    ),
    ("A new process's restore\n13 GB, H200", "s", "dcp.load", "A new process's first restore"),
    ("Going on after a lost node\nA small model, CPUs", "s", "Ray Train with DCP", "One node of three is lost"),
]


def figures(row):
    (cells,) = re.findall(rf"(?m)^\| {row}[^|]*\|(.*)\|$", (DOCS / "performance.md").read_text())
    return [float(re.search(r"\d[\d.]*", cell)[0]) for cell in cells.split("|")]


def draw(axes, title, unit, peer, row):
    values = figures(row)
    bars = axes.barh([1, 0], values, 0.45, color=["#1f6feb", "#9aa4af"])
    axes.bar_label(bars, [f"{value:g} {unit}" for value in values], padding=4)
    for at, name in ((1, "ckpt-service"), (0, peer)):
        axes.text(0, at + 0.3, name, fontsize=9)
    axes.set(xlim=(0, 1.35 * max(values)), ylim=(-0.3, 1.65))
    axes.set_title(title, loc="left", fontsize=10)
    axes.axis("off")


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif"})
    figure, all_axes = plt.subplots(1, len(PANELS), figsize=(9, 1.9), layout="tight")
    for axes, panel in zip(all_axes, PANELS, strict=True):
        draw(axes, *panel)
    figure.savefig(DOCS / "headline.svg", metadata={"Date": None})
