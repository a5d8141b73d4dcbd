"""The report in a terminal: the answers in about one screen, and the long tables on request."""

import shlex
import sys

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dsw_agent.report.model import JOB, Comparison, Report
from dsw_agent.report.output import changes, outside, overview, tables
from dsw_agent.text import printable

LONG_ROWS = 15
RANGE_ROWS = 10
SHORT_ROWS = 5
PIPED_WIDTH = 160
TEXT_WIDTH = 100
# On a narrow terminal these columns go, in this order, until the names have so much room.
_DISPENSABLE = {
    **dict.fromkeys(("Std dev", "Min", "Mean", "Max", "Write rate", "Read rate", "Shared"), 30),
    **dict.fromkeys(("Span", "Count", "SM", "Write", "Read", "Tensor"), 16),
}
_COLOURS = {"slower": "red", "faster": "green", "": ""}


def show(report: Report, job: list[str], *, long: bool) -> None:
    console = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH)
    with console.capture() as capture:
        console.print(Text(overview.headline(report), "bold"))
        for line in overview.about_the_run(report):
            console.print(Text(line))
        if report.profiler != "ncu":
            _findings(console, report)
        if isinstance(report.comparison, Comparison):
            _comparison(console, report.comparison, LONG_ROWS if long else SHORT_ROWS)
        if long or not isinstance(report.comparison, Comparison):
            _answers(console, report, job, long)
        if long:
            for table in tables.long_tables(report, LONG_ROWS):
                _table(console, table)
        else:
            console.print(
                Text("\nMore: --tables prints the long tables, --html FILE draws charts.", "dim")
            )
    sys.stdout.writelines(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def _findings(console: Console, report: Report) -> None:
    console.print(Text("\nFindings", "bold"))
    grid = Table.grid(padding=(0, 1))
    for number, finding in enumerate(report.findings, 1):
        grid.add_row(f"{number}.", Text(finding.message))
    console.print(
        grid if report.findings else Text(report.no_findings or ""),
        width=min(console.width, TEXT_WIDTH),
    )


def _comparison(console: Console, comparison: Comparison, rows: int) -> None:
    console.print(Text(f"\nCompared with {overview.title(comparison.against)}", "bold"))
    sentence, word = changes.verdict(comparison)
    console.print(Text(sentence, _COLOURS[word]))
    for line in changes.explanation(comparison):
        console.print(Text(line))
    for table in changes.tables(comparison, rows):
        _table(console, table)


def _answers(console: Console, report: Report, job: list[str], long: bool) -> None:
    _table(console, outside.stalls(report, 3 * LONG_ROWS if long else SHORT_ROWS + 1))
    _table(console, overview.gpu_time(report))
    _table(console, outside.utilization(report))
    _table(console, outside.stacks(report, 2 * LONG_ROWS if long else SHORT_ROWS + 1))
    _table(console, outside.stacks(report, LONG_ROWS if long else SHORT_ROWS - 2, helpers=True))
    _table(console, overview.idle_calls(report, LONG_ROWS if long else SHORT_ROWS - 1))
    if lines := overview.steps(report, 100 if long else 8):
        console.print(Text.assemble(("\nSteps  ", "bold"), "\n".join(lines)))
    elif report.no_steps:
        console.print(Text.assemble(("\nSteps  ", "bold"), report.no_steps))
    _table(console, overview.ranges(report, 4 * RANGE_ROWS if long else RANGE_ROWS))
    if report.no_ranges:
        console.print(Text(f"\n{report.no_ranges}"), width=min(console.width, TEXT_WIDTH))
    _table(console, overview.drift(report, LONG_ROWS if long else SHORT_ROWS - 2))
    _table(console, overview.kernel_classes(report, LONG_ROWS if long else SHORT_ROWS - 1))
    _table(console, overview.kernels(report, LONG_ROWS if report.profiler == "ncu" else SHORT_ROWS))
    if advice := outside.next_step(report):
        console.print(Text(f"\n{advice}"), width=min(console.width, TEXT_WIDTH))
    if top := report.top_kernel:
        line = top.ncu_command.removesuffix(JOB) + (shlex.join(job) or JOB)
        console.print(Text(f"\n{overview.ncu_hint(report)}"), no_wrap=True, overflow="ellipsis")
        console.print(Text(f"  {printable(line)}", "cyan"), soft_wrap=True)  # one line, to copy


def _table(console: Console, table: tables.Table) -> None:
    if table.rows:
        console.print(Text(f"\n{table.title}", "bold"))
        console.print(_grid(table, console.width))
        for note in table.notes:
            console.print(Text(note, "dim"))


def _grid(table: tables.Table, width: int) -> Table:
    widths = {
        heading: 2 + max(len(heading), *(len(row.cells[heading]) for row in table.rows))
        for heading in table.rows[0].cells
    }
    labels = ["  " * row.depth + row.label for row in table.rows]
    for heading, room in _DISPENSABLE.items():
        if sum(widths.values()) + min(room, max(map(len, labels))) > width:
            widths.pop(heading, None)
    grid = Table(
        *(Column(heading, justify="right", no_wrap=True) for heading in widths),
        Column("Name", no_wrap=True, ratio=1),
        box=None,
        pad_edge=False,
        expand=True,
        header_style="dim",
    )
    for row, label in zip(table.rows, labels, strict=True):
        cells = (row.cells[heading] for heading in widths)
        grid.add_row(*cells, Text(label), style=_COLOURS[row.verdict])
    return grid
