"""One step as lanes of pieces, few enough for a page however many kernels it has."""

from typing import NamedTuple

import numpy as np

from dsw_agent.report.model import Drawing, Lane, Piece
from dsw_agent.report.names import clipped, short_name
from dsw_agent.report.range_names import SEPARATOR, name_of
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import Work
from dsw_agent.report.summary.arrays import Integers, groups, order_by
from dsw_agent.report.timeline.idle import CAUSES, LAUNCHES, TINY_NS, Gaps
from dsw_agent.report.timeline.labels import label_of

MAX_PIECES = 1400
MAX_STREAMS = 5
MAX_DEPTHS = (4, 2)  # of the thread that runs the loop, and of the busiest other one
_IDLE = "GPU idle"
_FINEST = 2000  # parts of a step; a screen shows no more


class _Row(NamedTuple):
    title: str
    starts: Integers
    ends: Integers
    items: Integers  # places in `described`
    described: list[tuple[str, str]]  # the kind and the name


def draw(
    events: Events, pid: int, tid: int, work: Work | None, gaps: Gaps | None, since: int, until: int
) -> Drawing:
    rows = _ranges(events, pid, tid, since, until)
    if work is not None and gaps is not None:
        rows += _streams(work, since, until)
        rows.append(_idle(work, gaps, since, until))
    width = 1 + (until - since) // _FINEST
    while True:
        merged = [_merged(row, since, until, width) for row in rows]
        if sum(table.shape[1] for table in merged) <= MAX_PIECES:
            break
        width += 1 + width // 3
    lanes = [
        Lane(
            row.title,
            [Piece(*numbers, *row.described[item]) for *numbers, item in table.T.tolist()],
        )
        for row, table in zip(rows, merged, strict=True)
    ]
    return Drawing(until - since, lanes)


def _ranges(events: Events, pid: int, tid: int, since: int, until: int) -> list[_Row]:
    paths = list(events.tree.paths)
    depths = np.array([path.count(SEPARATOR) for path in paths], np.int64)
    described = [("range", clipped(name_of(path))) for path in paths]
    threads = events.tree.threads.get(pid, {})
    shown = {t: np.flatnonzero((c.ends > since) & (c.starts < until)) for t, c in threads.items()}
    chosen = sorted(shown, key=lambda thread: (thread != tid, -len(shown[thread])))
    rows = []
    for thread, title, most in zip(chosen, ("CPU", "Other thread"), MAX_DEPTHS, strict=False):
        starts, ends, numbers, _ = (column[shown[thread]] for column in threads[thread])
        for place, (_, level) in enumerate(list(groups(depths[numbers]))[:most]):
            columns = starts[level], ends[level], numbers[level]
            rows.append(_Row("" if place else title, *columns, described))
    return rows


def _streams(work: Work, since: int, until: int) -> list[_Row]:
    parts = [np.empty((4, 0), np.int64)]
    for piece in work.pieces("start", "end", "kind", "stream"):
        if piece[0][0] >= until:
            break
        if len(rows := np.flatnonzero((piece[1] > since) & (piece[0] < until))):
            parts.append(np.stack([column[rows] for column in piece]))
    table = np.concatenate(parts, axis=1)
    used, table[2] = np.unique(table[2], return_inverse=True)
    kinds = [work.kinds[number] for number in used]
    described = [(_colour(label_of(kind)), clipped(short_name(kind.name))) for kind in kinds]
    time = {stream: np.sum(table[1, rows] - table[0, rows]) for stream, rows in groups(table[3])}
    ranked = sorted(time, key=lambda stream: -time[stream])
    titles = {f"Stream {stream}": [stream] for stream in ranked[:MAX_STREAMS]}
    if len(ranked) > MAX_STREAMS:
        titles[f"{len(ranked) - MAX_STREAMS} more streams"] = ranked[MAX_STREAMS:]
    lanes = {title: table[:, np.isin(table[3], streams)] for title, streams in titles.items()}
    return [_Row(title, lane[0], lane[1], lane[2], described) for title, lane in lanes.items()]


def _idle(work: Work, gaps: Gaps, since: int, until: int) -> _Row:
    tables = [np.stack(gaps)[:, (gaps.ends > since) & (gaps.starts < until)]]
    for starts, lengths in work.pieces("start", "gap"):
        if starts[0] > until:
            break
        tiny = (lengths > 0) & (lengths < TINY_NS) & (starts > since) & (starts <= until)
        ends = starts[tiny]
        tables.append(np.stack([ends - lengths[tiny], ends, np.full(len(ends), LAUNCHES)]))
    table = np.concatenate(tables, axis=1)
    starts, ends, causes = table[:, np.argsort(table[0])]
    return _Row(_IDLE, starts, ends, causes, [(f"idle-{cause}", cause) for cause in CAUSES])


def _colour(label: str) -> str:
    use, _, rest = label.partition("/")
    return rest.partition("/")[0] if use == "compute" else use


def _merged(row: _Row, since: int, until: int, width: int) -> Integers:
    """Rows of starts, ends, busy times, counts and items. Narrow neighbours become one piece,
    which is named after the longest of them.
    """
    starts, ends = (column.clip(since, until) - since for column in (row.starts, row.ends))
    if not len(starts):
        return np.empty((5, 0), np.int64)
    lengths = ends - starts
    wide = lengths >= width
    opens = np.concatenate([[True], (np.diff(starts // width) != 0) | wide[1:] | wide[:-1]])
    if row.title == _IDLE:  # gaps with one cause become a stretch that has room for its label
        opens[1:] &= (np.diff(row.items) != 0) | (starts[1:] - ends[:-1] > width)
    first = np.flatnonzero(opens)
    longest = order_by(np.cumsum(opens), -lengths)[first]
    counts = np.diff(first, append=len(starts))
    sums = np.maximum.reduceat(ends, first), np.add.reduceat(lengths, first), counts
    return np.stack([starts[first], *sums, row.items[longest]])
