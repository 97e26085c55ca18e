"""A report as one HTML page that needs no script and no other file. All text goes through `_text`."""

import html
import math
from collections.abc import Callable, Iterable, Sequence

from ckpt_service.hang_lines import hang_lines
from ckpt_service.report.causes import Event
from ckpt_service.report.goodput import PARTS, Report
from ckpt_service.report.words import (
    accused,
    advised,
    counted,
    duration,
    hang_summary,
    moment,
    outcome,
    pinned,
    printable,
    size,
    standing,
)
from ckpt_service.results import CheckpointInfo, Hang
from ckpt_service.storage.run.record import Ending

_WIDTH = 960
_LEFT = 72
_RIGHT = 24
_TOP = 12
_BOTTOM = 44
_ROWS_SHOWN = 15
_METRICS_SHOWN = 6
_COLOURS = "#2a7f62", "#3b76c4", "#d1495b", "#b5489e", "#8a63b8", "#e08e2b", "#2aa5b8", "#a39a3b", "#8b8f98"
_STYLE = """
:root { color-scheme: light dark; --faint: #8885; --soft: color-mix(in srgb, CanvasText 65%, Canvas) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.3rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2.2rem }
h3 { font-size: .95rem; margin: .6rem 0 0; overflow-wrap: anywhere }
.big { font-size: 2.4rem; font-weight: 650; margin-right: .4rem } .soft, th { color: var(--soft) }
.bar { display: flex; height: 26px; border-radius: 4px; overflow: hidden; margin: .6rem 0 }
i { display: inline-block; width: .75em; height: .75em; border-radius: 2px; margin-right: .5em }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .9rem .2rem 0; border-bottom: 1px solid var(--faint); vertical-align: top }
th { font-weight: 500 } td { white-space: nowrap } td:last-child { white-space: normal; overflow-wrap: anywhere }
svg { width: 100%; height: auto } svg text { fill: var(--soft); font-size: 12px } summary { cursor: pointer }
pre { font-size: 12px; overflow-x: auto; margin: .3rem 0 .8rem }
.grid { stroke: var(--faint) } .line { fill: none; stroke-width: 2; stroke-linejoin: round }
"""


def page(report: Report) -> bytes:
    colours = dict(zip(PARTS, _COLOURS, strict=True))
    commits = sum(job.commits for job in report.jobs)
    failed = sum(job.failed_saves for job in report.jobs)
    counts = [counted(len(report.jobs), "job"), counted(commits, "save"), counted(len(report.failures), "failure")]
    counts.append(counted(report.repeated_steps, "repeated step"))
    if report.rollbacks:
        counts.append(counted(len(report.rollbacks), "rollback"))
    if failed:
        counts.append(counted(failed, "failed save"))
    if report.divergences:
        counts.append(counted(len(report.divergences), "diverged save"))
    shares = {part: seconds / (report.wall_s or 1) for part, seconds in report.parts.items()}
    advice = ""
    if report.advice:
        advice = f"<p>{_text(advised(report.advice))}</p>"
    parent = ""
    if report.parent:
        parent = f'<p class="soft">Its parent is {_text(report.parent)}</p>'
    body = [
        f"<h1>{_text(report.url)}</h1>{parent}",
        f'<p><span class="big">{report.goodput:.1%}</span> of {duration(report.wall_s)} went into training that was '
        f'kept.<br><span class="soft">{", ".join(counts)}. The last job {_text(outcome(report.jobs[-1]))}</span></p>',
        *(f"<p><strong>{_text(accused(suspect))}</strong></p>" for suspect in report.suspect_hosts),
        advice,
        '<h2>Where the time went</h2><div class="bar">',
        *(f'<div style="flex:{shares[part]:.5f};background:{colours[part]}" title="{part}"></div>' for part in PARTS),
        "</div><table>",
        *(
            f'<tr><td><i style="background:{colours[part]}"></i>{part}</td><td>{duration(seconds)}</td>'
            f'<td>{shares[part]:.1%}</td><td class="soft">{PARTS[part]}</td></tr>'
            for part, seconds in report.parts.items()
            if seconds
        ),
        f"</table><h2>Steps against wall time</h2>{_timeline(report, colours)}",
        _events("Failures", report.failures),
        _hangs(report.hangs),
        _events("Rollbacks", report.rollbacks),
        _events("Damaged checkpoints", report.damaged),
        _section("Diverged saves", ["When", "How"], [(moment(one.at), one.cause) for one in report.divergences]),
        _section("Failed saves", ["When", "Step", "Error"], _failed_saves(report)),
        _section("Jobs", ["Began", "Ran for", "Ranks", "Saves", "Outcome"], _jobs(report)),
        _metrics(report.checkpoints, colours["saving"]),
        _section("Checkpoints", ["Saved", "Step", "Ranks", "Size", "Metrics"], map(_checkpoint, report.checkpoints)),
    ]
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
        f'content="{policy}"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(report.url)}</title><style>{_STYLE}</style><body>{''.join(body)}</body></html>"
    ).encode()


def _text(value: object) -> str:
    return html.escape(printable(value))


def _section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Make a table, newest first. Older rows are folded away."""

    def table(part: Sequence[str]) -> str:
        return f"<table><tr>{''.join(f'<th>{name}</th>' for name in header)}</tr>{''.join(part)}</table>"

    lines = [f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows][::-1]
    if not lines:
        return ""
    section = f"<h2>{title}</h2>{table(lines[:_ROWS_SHOWN])}"
    if older := lines[_ROWS_SHOWN:]:
        section += f"<details><summary>{len(older):,} older</summary>{table(older)}</details>"
    return section


def _events(title: str, events: Sequence[Event]) -> str:
    return _section(title, ["When", "Step", "Cause"], [(moment(one.at), one.step, one.cause) for one in events])


def _hangs(hangs: Sequence[Hang]) -> str:
    """List the newest first, each with its stacks folded away."""
    items = []
    for hang in reversed(hangs):
        summary = _text(f"{moment(hang.at)}, {hang_summary(hang)}")
        lines = "\n".join(map(_text, hang_lines(hang) or ["Its stacks are no longer kept."]))
        items.append(f"<details><summary>{summary}</summary><pre>{lines}</pre></details>")
    if not items:
        return ""
    return f"<h2>Hangs</h2>{''.join(items)}"


def _failed_saves(report: Report) -> list[Sequence[object]]:
    return [(moment(save.at), save.step, save.error) for job in report.jobs for save in job.saves if save.error]


def _jobs(report: Report) -> Iterable[Sequence[object]]:
    for job in report.jobs:
        ranks = ", ".join(dict.fromkeys(str(stretch.world_size) for stretch in job.stretches))
        yield moment(job.began_at), duration(job.seen_at - job.began_at), ranks, f"{job.commits:,}", outcome(job)


def _checkpoint(info: CheckpointInfo) -> Sequence[object]:
    metrics = ", ".join(f"{name} = {value:.4g}" for name, value in info.metrics.items())
    details = "; ".join(filter(None, [metrics, standing(info), pinned(info)]))
    return moment(info.created_at), info.step, info.world_size, size(info.nbytes), details


class _Chart:
    """Axes, and marks at the values that they are given."""

    def __init__(self, xs: Sequence[float], ys: Sequence[float], height: int) -> None:
        self._height = height
        self._marks = list[str]()
        self._xs, self._ys = ((min(found), max(found) - min(found) or 1.0) for found in (xs, ys))

    def at(self, x: float, y: float) -> tuple[float, float]:
        across = (x - self._xs[0]) / self._xs[1]
        up = (y - self._ys[0]) / self._ys[1]
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(
            self._height - _BOTTOM - up * (self._height - _BOTTOM - _TOP), 1
        )

    def line(self, points: Iterable[tuple[float, float]], colour: str, style: str = "") -> None:
        placed = " ".join(f"{x},{y}" for x, y in dict.fromkeys(self.at(*point) for point in points))
        self._marks.append(f'<polyline class="line" stroke="{colour}" {style} points="{placed}"/>')

    def dots(self, points: Iterable[tuple[float, float, str]], colour: str, radius: float) -> None:
        """Draw labelled dots. Of those that would overlap, only the last is drawn."""
        spaced = {self.at(x, y)[0] // (3 * radius): (*self.at(x, y), label) for x, y, label in points}
        for x, y, label in spaced.values():
            self._marks.append(
                f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{colour}"><title>{_text(label)}</title></circle>'
            )

    def cross(self, x: float, y: float, label: str, colour: str) -> None:
        left, top = (value - 5 for value in self.at(x, y))
        shape = f'd="M{left:.1f},{top:.1f}l10,10m0,-10l-10,10" stroke="{colour}" stroke-width="3"'
        self._marks.append(f"<path {shape}><title>{_text(label)}</title></path>")

    def triangle(self, x: float, y: float, label: str, colour: str) -> None:
        left, top = self.at(x, y)
        shape = f'd="M{left - 6:.1f},{top - 6:.1f}h12l-6,12z" fill="{colour}"'
        self._marks.append(f"<path {shape}><title>{_text(label)}</title></path>")

    def bar(self, from_x: float, to_x: float, y: float, label: str, colour: str) -> None:
        left, top = self.at(from_x, y)
        width = max(self.at(to_x, y)[0] - left, 3)
        shape = f'x="{left}" y="{top - 3:.1f}" width="{width:.1f}" height="6" fill="{colour}"'
        self._marks.append(f"<rect {shape}><title>{_text(label)}</title></rect>")

    def svg(self, x_title: str, name_y: Callable[[float], str]) -> str:
        axes = []
        floor = self._height - _BOTTOM
        for value in _ticks(*self._ys):
            y = self.at(0, value)[1]
            axes.append(f'<path class="grid" d="M{_LEFT},{y}H{_WIDTH - _RIGHT}"/>')
            axes.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{name_y(value)}</text>')
        for value in _ticks(*self._xs):
            axes.append(f'<text x="{self.at(value, 0)[0]}" y="{floor + 20}" text-anchor="middle">{value:,.10g}</text>')
        axes.append(f'<text x="{(_WIDTH + _LEFT) // 2}" y="{floor + 38}" text-anchor="middle">{x_title}</text>')
        return f'<svg viewBox="0 0 {_WIDTH} {self._height}" role="img">{"".join(axes + self._marks)}</svg>'


def _ticks(low: float, span: float) -> list[float]:
    power = 10 ** math.floor(math.log10(span / 6))
    stride = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
    first = math.ceil(low / stride)
    return [at * stride for at in range(first, first + 7) if at * stride <= low + span * 1.0001]


def _timeline(report: Report, colours: dict[str, str]) -> str:
    origin = report.jobs[0].began_at
    stretches = [stretch for job in report.jobs for stretch in job.stretches]
    unit, name = next(
        pair
        for pair in ((3600, "hours"), (60, "minutes"), (1, "seconds"))
        if report.wall_s >= 3 * pair[0] or pair[0] == 1
    )
    steps = [sample.step for stretch in stretches for sample in stretch.samples]
    steps += [event.step for event in (*report.failures, *report.rollbacks)] + [hang.step for hang in report.hangs]
    chart = _Chart([0, report.wall_s / unit], steps or [0], 340)
    end = None
    for stretch in (one for one in stretches if one.tier or len(one.samples) > 1):
        points = [((sample.at - origin) / unit, float(sample.step)) for sample in stretch.samples]
        chart.line([end or points[0], points[0]], colours["down"], 'stroke-dasharray="2 4"')
        chart.line(points, colours["training"])
        end = points[-1]
    saves = [save for job in report.jobs for save in job.saves if not save.error]
    labels = [f"step {one.step}: cost {duration(one.cost_s)}, committed in {duration(one.seconds)}" for one in saves]
    placed = [((one.at - origin) / unit, one.step, label) for one, label in zip(saves, labels, strict=True)]
    is_crowded = len(saves) >= 100
    radius = 2.5 if is_crowded else 3.5
    chart.dots(placed, colours["saving"], radius)
    for stretch in (one for one in stretches if one.ending is Ending.RESIZED):
        last = stretch.samples[-1]
        chart.dots([((last.at - origin) / unit, last.step, "resized")], colours["resizing"], 6)
    for hang in (one for one in report.hangs if not one.has_passed):
        began = (hang.at - origin) / unit
        chart.bar(began, began + hang.seconds / unit, hang.step, hang.cause, colours["hung"])
    for rollback in report.rollbacks:
        chart.triangle((rollback.at - origin) / unit, rollback.step, rollback.cause, colours["restoring"])
    for failure in (*report.divergences, *report.failures):
        chart.cross((failure.at - origin) / unit, failure.step, failure.cause, colours["repeated"])
    marks = [("saving", "● save"), ("repeated", "✕ failure"), ("hung", "▬ hang"), ("restoring", "▼ rollback")]
    marks += [("resizing", "● resize"), ("down", "┈ not training")]
    legend = " &emsp; ".join(f'<span style="color:{colours[part]}">{text}</span>' for part, text in marks)
    if is_crowded:
        legend += " &emsp; Where saves lie close together, only some are marked."
    return chart.svg(f"{name} since {moment(origin)}", "{:,.10g}".format) + f'<p class="soft">{legend}</p>'


def _metrics(checkpoints: Sequence[CheckpointInfo], colour: str) -> str:
    series: dict[str, dict[float, float]] = {}
    for info in checkpoints:
        for name, value in info.metrics.items():
            if abs(value) < 1e300:
                series.setdefault(name, {})[info.step] = value
    charts = []
    for name, values in [item for item in series.items() if len(item[1]) > 1][:_METRICS_SHOWN]:
        low = min(values.values())
        high = max(values.values())
        chart = _Chart(list(values), [low, max(high, low + max(abs(low) * 1e-6, 1e-30))], 190)
        chart.line(sorted(values.items()), colour)
        charts.append(f"<h3>{_text(name)}</h3>{chart.svg('step', '{:.4g}'.format)}")
    if not charts:
        return ""
    return f"<h2>Metrics of the checkpoints</h2>{''.join(charts)}"
