"""Gets each report's summary in the cheapest way: the cache, an export beside it, or a new one."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dsw_agent.host.disk import Space
from dsw_agent.report.inputs import Inputs, Unreadable, exports_of, needs_converting, profiler_of
from dsw_agent.report.read import cache, ncu, nsys, torch
from dsw_agent.report.read.convert import Conversions
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.joined_metrics import JoinedMetrics
from dsw_agent.report.read.spool import Spool
from dsw_agent.report.summarise import summarise
from dsw_agent.report.summary.segment import Summary


class Reader:
    def __init__(self, inputs: Inputs, step: str | None) -> None:
        self._step = step
        self._space = Space(Path(tempfile.gettempdir()))
        self._has_nsys = shutil.which("nsys") is not None
        self._metrics = JoinedMetrics(inputs, self._events_of_metrics)
        self._conversions = Conversions(list(filter(self._is_due, inputs.to_read)), self._space)

    def close(self) -> None:
        self._conversions.close()

    def read(self, report: Path) -> Summary:
        problem = None
        for export in self._exports(report):
            try:
                if self._stands_in(export, report):
                    return self._cached(export, report)
                problem = (
                    f"nothing shows that {export.name} is its export. "
                    "Put nsys on PATH, or name the export itself"
                )
            except (Unreadable, OSError) as error:
                problem = f"its export {export.name} cannot be read: {error}"
        if problem and not self._can_export(report):
            raise Unreadable(problem)
        return self._cached(report, report)

    def _exports(self, report: Path) -> list[Path]:
        """Where nsys can make a new export, only one that is surely the whole report will do."""
        found = exports_of(report)
        return list(filter(nsys.is_complete, found)) if self._can_export(report) else found

    def _stands_in(self, export: Path, report: Path) -> bool:
        return not report.exists() or nsys.is_export_of(export, report)

    def _can_export(self, report: Path) -> bool:
        return self._has_nsys and report.exists()

    def _is_due(self, report: Path) -> bool:
        """Whether it will have to be converted."""
        with contextlib.suppress(OSError):  # reported when its turn comes
            return needs_converting(report) and not (
                self._exports(report) or cache.has(self._key(report, report))
            )
        return False

    def _key(self, source: Path, report: Path) -> str:
        joined = (cache.key_of(each) for each in self._metrics.beside(report) if each.exists())
        return cache.key_of(source, self._step, *joined)

    def _cached(self, source: Path, report: Path) -> Summary:
        key = self._key(source, report)
        if (summary := cache.load(key)) is None:
            summary = self._summarise(source, report)
            if key == self._key(source, report):  # it was not being written meanwhile
                cache.store(key, summary)
        return summary

    def _summarise(self, source: Path, report: Path) -> Summary:
        if profiler_of(source) == "ncu":
            with self._conversions.of(source) as converted:
                return ncu.read(converted)
        with self._events(source) as events:
            self._metrics.join(report, events)
            return summarise(events, self._step)

    @contextlib.contextmanager
    def _events(self, source: Path) -> Iterator[Events]:
        with contextlib.closing(Spool(self._space)) as spool:
            events = Events(spool)
            if profiler_of(source) == "torch":
                torch.read(source, events)
            elif needs_converting(source):
                with self._conversions.of(source) as converted:
                    nsys.read(converted, events)
            else:
                nsys.read(source, events)
            yield events

    def _events_of_metrics(self, report: Path) -> contextlib.AbstractContextManager[Events]:
        proven = (export for export in self._exports(report) if self._stands_in(export, report))
        return self._events(next(proven, report))
