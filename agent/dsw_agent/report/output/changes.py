"""The result of `--against`, in the words and numbers that the terminal and the page share."""

from collections.abc import Sequence

from dsw_agent.report.model import Change, Comparison, Finding, RangeChange
from dsw_agent.report.names import clipped, label_in_words, nanoseconds, short_names
from dsw_agent.report.output.tables import MISSING, Bar, Row, Table, make
from dsw_agent.text import printable

_LEGEND = {"before": "Before", "after": "After"}
_KERNELS = "kernel-changes"
_MIN_PART = 0.01  # of the largest row


def verdict(comparison: Comparison) -> tuple[str, str]:
    """One sentence, and "slower", "faster" or nothing."""
    if (step := comparison.steps) is None:
        rows = [*comparison.ranges, *comparison.kernels, *comparison.gpus]
        words = "There are no steps to compare."
        if span := comparison.span:
            words += f" The whole job took {_times(span)}, which is one measurement of each."
        if count := sum(row.significant for row in rows):
            words += f" {count} of {len(rows)} times changed by more than the noise."
        return words, ""
    if not comparison.conclusive:
        return f"Too few steps to tell a change from noise. The mean step: {_times(step)}.", ""
    if not step.significant:
        return f"No clear change in the mean step: {_times(step)}.", ""
    return f"The mean step is {_word(step)}: {_times(step)}. This is more than noise.", _word(step)


def explanation(comparison: Comparison) -> list[str]:
    lines = []
    for title, findings in (
        ("No longer", comparison.findings_gone),
        ("Now", comparison.findings_new),
    ):
        if findings:
            lines.append(f"{title} a finding: {', '.join(map(_finding, findings))}.")
    if (waiting := comparison.waiting) and waiting.significant and comparison.steps:
        lines.append(f"In each step the CPU waits for the GPU: {_times(waiting)}.")
    return lines


def tables(comparison: Comparison, limit: int) -> list[Table]:
    per = f"mean per {comparison.per}"
    step = comparison.steps.name if comparison.steps else None
    largest = max((max(row.before_ns, row.after_ns) for row in comparison.time), default=0)
    time = [
        (row, label_in_words(row.name))
        for row in comparison.time
        if max(row.before_ns, row.after_ns) >= _MIN_PART * largest
    ]
    around = (
        [step] if any(row.path[0] == step and row.path[1:] for row in comparison.ranges) else []
    )
    # What lies in a range that came or went needs no row.
    whole = {tuple(row.path) for row in comparison.ranges if not (row.before_ns and row.after_ns)}
    ranges = [
        (row, _last_names(row.path[row.path[:1] == around :]))
        for row in sorted(comparison.ranges, key=lambda row: -abs(_growth_of_work(row)))
        if row.path != around and tuple(row.path[:-1]) not in whole
    ]
    kernels = [(row, row.name) for row in comparison.kernels]
    found = [
        _table("gpu-changes", f"GPU time, {per if step else 'per second'}", time, limit),
        _table("range-changes", f"Ranges, {per}", ranges, limit),
        _table(_KERNELS, f"Kernels, {per}", kernels, limit),
    ]
    return [table for table in found if table.rows]


def _table(key: str, title: str, labelled: Sequence[tuple[Change, str]], limit: int) -> Table:
    if len(labelled) > limit:
        labelled = sorted(labelled, key=lambda pair: not pair[0].significant)
    longest = max((max(row.before_ns, row.after_ns) for row, _ in labelled[:limit]), default=1) or 1
    labels = [label for _, label in labelled[:limit]]
    rows = []
    for (row, _), label in zip(
        labelled, short_names(labels) if key == _KERNELS else labels, strict=False
    ):
        before, after = (nanoseconds(ns) if ns else MISSING for ns in (row.before_ns, row.after_ns))
        cells = {"Before": before, "After": after, "Change": _percent(row)}
        word, colour = _word(row, as_speed=False), _word(row)
        if isinstance(row, RangeChange):
            waited = row.waiting_after_ns - row.waiting_before_ns
            cells["Of it waiting"] = (
                f"{'+' * (waited > 0)}{nanoseconds(waited)}" if waited else MISSING
            )
            word = colour
            if abs(waited) > abs(_growth_of_work(row)):
                word, colour = f"waits {'more' if waited > 0 else 'less'}", ""
        cells["Result"] = word if row.significant else "not clear"
        bars = [
            [Bar("before", row.before_ns / longest, before)],
            [Bar("after", row.after_ns / longest, after)],
        ]
        rows.append(Row(row.name, label, cells, bars=bars, verdict=colour * row.significant))
    hidden = sum(row.significant for row, _ in labelled[limit:])
    note = f"{hidden} more in `--csv comparison`." if hidden else ""
    return make(key, title, rows, note, size=len(labelled), legend=_LEGEND)


def _last_names(path: list[str]) -> str:
    return printable(" > ".join([*(clipped(name, 20) for name in path[-2:-1]), path[-1]]))


def _growth_of_work(row: RangeChange) -> float:
    return (row.after_ns - row.waiting_after_ns) - (row.before_ns - row.waiting_before_ns)


def _finding(finding: Finding) -> str:
    return f"`{'/'.join(filter(None, (finding.kind, finding.cause)))}` ({finding.share:.0%})"


def _times(row: Change) -> str:
    return (
        f"{nanoseconds(row.before_ns)} before, {nanoseconds(row.after_ns)} after ({_percent(row)})"
    )


def _word(row: Change, as_speed: bool = True) -> str:
    words = ("faster", "slower") if as_speed else ("less time", "more time")
    return words[row.after_ns > row.before_ns]


def _percent(row: Change) -> str:
    if row.change_percent is None:
        return "new"
    return f"{row.change_percent:+.1f}%" if row.after_ns else "gone"
