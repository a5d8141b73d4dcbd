"""The report as one HTML file, with no script and nothing to fetch. `page.html` is its template."""

import re
from datetime import datetime, timezone
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from dsw_agent.report import names
from dsw_agent.report.model import Comparison, Drift, Report, Steps
from dsw_agent.report.output import (
    changes,
    outside,
    outside_pictures,
    overview,
    step_picture,
    tables,
)
from dsw_agent.text import printable
from dsw_agent.units import format_duration

TABLE_ROWS = 100
RANGE_ROWS = 30
CHART_ROWS = 8


class StepChart(NamedTuple):
    """Positions are in percent, from the top left. The time between segments is left out."""

    ticks: list[tuple[float, str]]  # the height and the label
    segments: list[tuple[float, float, str]]  # the left, the width and the label
    lines: list[str]  # the points of each segment
    dots: list[tuple[float, float, str]]


class Stretch(NamedTuple):
    """Part of the timeline. `left` and `width` are in percent."""

    kind: str  # "recorded", "left-out" or "gap"
    left: float
    width: float
    label: str
    tip: str


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clock": _clock, "duration": format_duration, "code": _with_code}
    environment.filters["clipped"] = names.clipped
    comparison = report.comparison if isinstance(report.comparison, Comparison) else None
    return environment.get_template("page.html").render(
        report=report,
        comparison=comparison,
        overview=overview,
        changes=changes,
        outside=outside,
        outside_pictures=outside_pictures,
        names=names,
        title=overview.title([s.report for s in report.segments] or [report.runs[0].folder]),
        tables=tables.long_tables(report, TABLE_ROWS),
        pictures=step_picture.pictures(report.details),
        picture_legend=step_picture.legend,
        timeline=_timeline(report),
        step_chart=_step_chart(report.steps) if report.steps and report.steps.over_time else None,
        trend=_trend,
        chart_rows=CHART_ROWS,
        range_rows=RANGE_ROWS,
    )


def _with_code(text: str) -> Markup:
    """Text in which `names` are set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _timeline(report: Report) -> list[Stretch]:
    if (run := report.coverage) is None or not report.segments:
        return []
    stretches = []

    def add(kind: str, started: float, ended: float, label: str, tip: str) -> None:
        if ended > started:
            scale = 100 / (run.ended - run.started)
            tip = f"{tip}: {format_duration(ended - started)} from {_clock(started)}"
            left, width = (started - run.started) * scale, (ended - started) * scale
            stretches.append(Stretch(kind, round(left, 3), round(width, 3), label, tip))

    reached = run.started
    for number, segment in enumerate(report.segments, 1):
        if segment.started is not None and segment.ended is not None:
            add("gap", reached, segment.started, "", "Not recorded")
            kind = "recorded" if segment.problem is None else "left-out"
            add(kind, segment.started, segment.ended, str(number), Path(segment.report).name)
            reached = max(reached, segment.ended)
    add("gap", reached, run.ended, "", "Not recorded")
    return stretches


def _step_chart(steps: Steps) -> StepChart:
    heights = names.round_ticks(1.05 * max(point.mean_ns for point in steps.over_time))
    top = heights[-1]
    ticks = [(100 - 100 * ns / top, names.nanoseconds(ns)) for ns in heights]
    chart = StepChart(ticks, [], [], [])
    width = 100 / len(steps.over_time)
    for segment, group in groupby(steps.over_time, lambda point: point.segment):
        first = len(chart.dots)
        for point in group:
            tip = f"{names.nanoseconds(point.mean_ns)} at {format_duration(point.seconds)}"
            left = (len(chart.dots) + 0.5) * width
            chart.dots.append((round(left, 2), round(100 - 100 * point.mean_ns / top, 2), tip))
        chart.lines.append(" ".join(f"{x},{y}" for x, y, _ in chart.dots[first:]))
        chart.segments.append((first * width, (len(chart.dots) - first) * width, str(segment + 1)))
    return chart


def _trend(row: Drift, rows: list[Drift]) -> tuple[str, float]:
    """A line's points and its baseline's height, in a 100 by 100 box that all `rows` share."""

    def ratios(drift: Drift) -> dict[int, float]:
        medians = enumerate(drift.segment_medians_ns)
        return {place: ns / drift.first_median_ns for place, ns in medians if ns is not None}

    every = [1.0, *(ratio for other in rows for ratio in ratios(other).values())]
    low, high = min(every), max(every)

    def height(ratio: float) -> float:
        return round(100 * (high - ratio) / (high - low), 1)

    step = 100 / (len(row.segment_medians_ns) - 1)
    points = (f"{place * step:.1f},{height(ratio)}" for place, ratio in ratios(row).items())
    return " ".join(points), height(1.0)
