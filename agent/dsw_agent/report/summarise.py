"""Reduces the events of one segment to its summary."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dsw_agent.report import steps
from dsw_agent.report.read.events import LAUNCH_CALL, Events
from dsw_agent.report.read.work import COPY, Work
from dsw_agent.report.summary.arrays import sums_by
from dsw_agent.report.summary.intervals import Union
from dsw_agent.report.summary.segment import USES, Role, Summary, Timeline
from dsw_agent.report.timeline import busy, cells, drawing, from_metrics, idle, ranges, whole_span
from dsw_agent.report.timeline.calls import Calls
from dsw_agent.report.timeline.labels import Labels

_AT_THE_END_NS = 1_000_000


def summarise(events: Events, step: str | None) -> Summary:
    """`step` is the range that the user named."""
    summary = events.summary
    summary.pids = sorted(events.pids)
    summary.has_metrics = bool(events.samples) or events.samples_joined
    summary.paths = list(events.tree.paths)
    launched = any(kind.table != "memory" for kind in events.kinds)
    summary.kernels_lost = not launched and any(map(LAUNCH_CALL.match, events.call_names))
    has_gpu_time = bool(events.work) and not summary.kernels_lost

    for number in sorted({gpu for gpu, _ in events.work}):
        work = Work(events, number)
        summary.timelines += [_of_gpu(events, work, step)] * has_gpu_time
        if events.recorded:
            summary.ended_mid_job |= work.last > events.recorded[1] - _AT_THE_END_NS
    for number in [] if events.work else sorted(events.samples):
        if samples := events.samples[number]():
            summary.gpus[number] = whole_span.of_samples(events, number, samples)
            if not (events.tree.threads or summary.kernels_lost):
                from_metrics.add(summary, number, summary.gpus[number], samples)
    if not has_gpu_time:
        summary.timelines += [_of_process(events, pid, step) for pid in events.tree.threads]
    _count(events)
    return summary


def _of_gpu(events: Events, work: Work, step: str | None) -> Timeline:
    pid = work.pids[0]
    with ThreadPoolExecutor(1) as beside:  # numpy works without Python's lock
        described = beside.submit(whole_span.of_work, events, work)
        calls = Calls(events, pid)
        found = steps.find(events, pid, work, calls.synchronizing[0], step)
        cut = cells.cut(events, pid, work, found)
        timeline, labels = _timeline(work.gpu, pid, found, cut), Labels(cut)

        def add_what_the_cpu_did() -> None:
            union = work.busy()
            timeline.waiting = calls.waiting_in(cut, union) if calls.recorded else None
            timeline.idle_calls = calls.while_idle(cut, union)
            whole_span.charge_idle_time(described.result(), events, work, union)

        added = beside.submit(add_what_the_cpu_did)
        busy.label(events, work, labels)
        gaps = idle.label(events, work, calls, found.loop, labels)
        _add_drawings(timeline, events, found, cut, work, gaps)
        added.result()
    gpu = events.summary.gpus[work.gpu] = described.result()
    labels.store(work.kinds, events.summary.paths, timeline)
    if found.loop:
        counts = timeline.work.columns["count"].sum(axis=0)[cut.roles[cut.blocks] == Role.STEP]
        timeline.launches_per_step = int(counts.sum()) / (len(found.loop.edges) - 1)
    for label, time in timeline.time.items():
        if (use := USES.index(label.partition("/")[0])) <= COPY:
            gpu.busy_ns[use] += time.sum()

    # Processes with no GPU of their own, such as a loader's workers, go with the first GPU.
    users = {user for _, user in events.work}
    others = [] if events.summary.timelines else sorted(events.tree.threads.keys() - users)
    _add_ranges(timeline, events, [pid, *others], found, cut, calls.waiting)
    return timeline


def _of_process(events: Events, pid: int, step: str | None) -> Timeline:
    found = steps.find(events, pid, None, np.empty(0, np.int64), step)
    cut = cells.cut(events, pid, None, found)
    timeline = _timeline(None, pid, found, cut)
    _add_ranges(timeline, events, [pid], found, cut, None)
    _add_drawings(timeline, events, found, cut, None, None)
    return timeline


def _timeline(gpu: int | None, pid: int, found: steps.Found, cut: cells.Cells) -> Timeline:
    return Timeline(
        gpu=gpu,
        pid=pid,
        step=found.loop.name if found.loop else None,
        source=found.loop.source if found.loop else "",
        only_layers=found.only_layers,
        edges=cut.edges,
        roles=cut.roles.astype(np.int8),
        numbers=cut.numbers,
        warm_up=cut.warm_up,
        blocks=cut.blocks,
    )


def _add_ranges(
    timeline: Timeline,
    events: Events,
    pids: list[int],
    found: steps.Found,
    cut: cells.Cells,
    waiting: Union | None,
) -> None:
    timeline.ranges = ranges.blocks(events.tree, pids, cut, waiting)
    if found.loop:
        calls = events.tree.threads.get(pids[0], {}).get(found.loop.thread or pids[0])
        timeline.grew = ranges.that_grew(events.tree, calls, cut)


def _add_drawings(
    timeline: Timeline,
    events: Events,
    found: steps.Found,
    cut: cells.Cells,
    work: Work | None,
    gaps: idle.Gaps | None,
) -> None:
    if found.loop:
        ranked = cut.steps[np.argsort(cut.lengths[cut.steps], kind="stable")].tolist()
        thread = found.loop.thread or timeline.pid
        for cell in {ranked[(len(ranked) - 1) // 2], ranked[-1]}:
            since, until = cut.edges[cell : cell + 2].tolist()
            timeline.drawings[cell] = drawing.draw(
                events, timeline.pid, thread, work, gaps, since, until
            )


def _count(events: Events) -> None:
    """Fill the tallies. They are large, so this is left until last."""
    summary, kinds = events.summary, list(events.kinds)
    summary.range_durations.names.of(summary.paths)
    for calls in (each for pid in events.tree.threads for each in events.tree.calls(pid)):
        summary.range_durations.add(calls.paths, calls.ends - calls.starts)

    for table in {kind.table for kind in kinds}:
        tally, moved = summary.tallies[table], np.zeros(len(kinds), np.int64)
        names = np.array([tally.names[kind.name] if kind.table == table else -1 for kind in kinds])
        for gpu in {gpu for gpu, _ in events.work}:
            for starts, ends, numbers, sizes in events.spool.pieces(
                ("work", gpu), "start", "end", "kind", "size"
            ):
                if len(rows := np.flatnonzero(names[numbers] >= 0)):
                    tally.add(names[numbers[rows]], (ends - starts)[rows])
                    moved += sums_by(numbers, sizes, len(kinds)) if table == "memory" else 0
        for kind, size in zip(kinds, moved.tolist(), strict=True):
            if kind.table == table == "memory":
                summary.bytes_moved[kind.name] = summary.bytes_moved.get(kind.name, 0) + size
