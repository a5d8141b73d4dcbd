"""Reads NVTX ranges, and sets aside those that the segment's end cut short."""

from collections import Counter
from functools import partial

import numpy as np

from dsw_agent.report.range_names import number_in
from dsw_agent.report.read.events import Events, OpenRange, tree_name
from dsw_agent.report.read.nsys.export import Column, Export, pids_of, tids_of
from dsw_agent.report.summary.arrays import Integers, Numbering, groups

TABLE = "NVTX_EVENTS"
_PUSH_POP, _START_END = (59, 70), (60, 71)  # live and imported
_DOMAIN_CREATED, _DOMAIN_DESTROYED = 75, 76
_NEVER = np.iinfo(np.int64).max
_ID = 1 << 32  # added to a string's id, to tell it from the number of a text


def read(export: Export, into: Events) -> None:
    texts = Numbering[str]()
    domains: dict[tuple[int, int], int] = {}  # the label of each process's domain
    # By thread and domain, since a domain's name can come after its ranges.
    found: dict[tuple[int, int], list[Integers]] = {}
    used_nvtx = False
    columns = Column("start"), Column("end", _NEVER), Column("eventType"), Column("globalTid", 0)
    naming = Column("domainId", 0), Column("textId", -1), Column("text", texts=texts)
    for starts, ends, kinds, threads, domain_ids, ids, labels in export.chunks(
        TABLE, *columns, *naming
    ):
        labels = np.where(ids >= 0, ids + _ID, labels)
        used_nvtx |= _DOMAIN_DESTROYED in kinds
        for row in np.flatnonzero(kinds == _DOMAIN_CREATED):
            domains[int(pids_of(threads[row])), int(domain_ids[row])] = int(labels[row])
        free = np.isin(kinds, _START_END)
        ranges = np.flatnonzero(free | np.isin(kinds, _PUSH_POP))
        for thread, of_thread in groups(threads[ranges]):
            for domain, of_domain in groups(domain_ids[ranges[of_thread]]):
                rows = ranges[of_thread][of_domain]
                table = np.stack([starts[rows], ends[rows], labels[rows], free[rows]])
                found.setdefault((thread, domain), []).append(table)
    # All that an old nsys keeps of a new `nvtx` package is the end of its domain.
    into.summary.ranges_lost = used_nvtx and not found

    listed = list(texts)

    def text(prefix: str, label: int) -> str:
        return prefix + (export.string(label - _ID) if label >= _ID else listed[label])

    cut: Counter[str] = Counter()
    last = into.recorded[1] if into.recorded else _NEVER
    while found:
        (thread, domain), tables = found.popitem()
        pid, tid = int(pids_of(np.array(thread))), int(tids_of(np.array(thread)))
        domain_name = text("", domains[pid, domain]) if (pid, domain) in domains else ""
        name_of = partial(text, f"{domain_name}:")
        table = np.concatenate(tables, axis=1)
        tables.clear()
        # nsys ends an open range at the segment's end, far beyond it, or not at all, by version.
        whole = table[1] < last
        for start, _, label, _ in table[:, ~whole].T.tolist():
            cut[name := name_of(label)] += 1
            if start < last:
                into.open_ranges.append(
                    OpenRange(pid, tid, tree_name(name), start, number_in(name))
                )
        into.add_ranges(pid, tid, name_of, table if whole.all() else table[:, whole])
    into.summary.cut_ranges = dict(cut)
    into.finish_ranges()
