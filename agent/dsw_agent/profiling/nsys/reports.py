"""What became of each segment. `nsys stop` returns 0 whatever happened to the report."""

import contextlib
import json
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from dsw_agent.errors import AgentError
from dsw_agent.host.disk import bytes_under
from dsw_agent.host.nsys.call import Call, one_line
from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.nsys.binary import Nsys
from dsw_agent.profiling.nsys.inspection import Contents, inspect
from dsw_agent.profiling.recording.collector import Outcome
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.text import write_stderr
from dsw_agent.units import format_duration, format_size

NO_METRICS = "it has no GPU metrics"
NOT_MOVED = "its report could not be put into the run's folder"
MAX_WITHOUT_METRICS = 2  # segments in a row, after which no more pauses are spent on them

_PID_REUSED = "Multiple different definitions of the same VmTidToPidInfo"
_PROGRESS = re.compile(r"\[\d+/\d+\]|Generating '|Generated:|\s+/")
_DUMP = "Import Failed with unexpected exception"
_ERROR_TEXT = re.compile(r'Type: ErrorText Value: "([^"]*)"')
_MAX_QUOTE_CHARACTERS = 600
_FINDINGS_SECONDS = 120


class Written(NamedTuple):
    outcome: Outcome
    reports: list[Path]  # one for each capture range; its raw data if nsys made no report of it
    remains: list[Path]  # raw data, or reports that could not be moved into the folder
    output: str  # of nsys
    wants_metrics: bool
    warning: str | None = None
    cut_at: float | None = None  # a capture range that lasts beyond this Unix time was cut


class Reports:
    """Checks them on a thread, beside the next segment. `then` gets each one that can be read."""

    def __init__(
        self,
        nsys: Nsys,
        folder: RunFolder,
        messenger: Messenger,
        then: Callable[[Segment, Path], None] | None = None,
    ) -> None:
        self.without_metrics = 0  # in a row, among those that asked for them
        self._nsys, self._folder, self._say, self._then = nsys, folder, messenger.say, then
        # Two threads, so that slow work never delays the next check. A thread's
        # niceness is its own and its children's, so that work alone gives way to the job.
        self._checking = ThreadPoolExecutor(1)
        self._afterwards = ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,))

    def submit(self, written: Written) -> int:
        """Each capture range becomes a segment of its own. Returns the size of the reports."""
        folder, first, size = self._folder, written.outcome.segment, 0
        parts: list[tuple[Segment, Path | None]] = []
        for report in written.reports:
            segment = first
            if parts:
                segment = msgspec.structs.replace(first, index=folder.reserve_index(), exports=[])
                folder.add(segment)
            size += bytes_under(report)
            if not (own := folder.file(segment.index, report.suffix)).exists():
                with contextlib.suppress(OSError):
                    report = report.rename(own)
            parts.append((segment, report))
        self._checking.submit(int).result()  # the check before this one
        is_in_doubt = self.without_metrics > 0
        check = self._checking.submit(_logged, self._check, written, parts or [(first, None)])
        if is_in_doubt:  # it decides whether another pause is spent
            check.result()
        return size

    def close(self) -> None:
        self._checking.shutdown()
        self._afterwards.shutdown()

    def _check(self, written: Written, parts: list[tuple[Segment, Path | None]]) -> None:
        for segment, report in parts:
            part = written if segment is parts[-1][0] else written._replace(cut_at=None)
            if report and report.suffix == ".qdstrm":
                part = part._replace(remains=[report, *part.remains])
                report = None
            self._judge(segment, report, part)
        findings = self._findings(report) if report and written.outcome.wants_findings else []
        verdict = {"problem": segment.problem, "warning": segment.warning, "findings": findings}
        written.outcome.tell_captures({"report": report and str(report), **verdict})

    def _judge(self, segment: Segment, report: Path | None, written: Written) -> None:
        contents, problem = Contents(), written.outcome.damage
        try:
            if not report:
                raise AgentError(self._why_no_report(written))
            contents = inspect(self._nsys, report, written.wants_metrics)
        except AgentError as error:
            problem = problem or str(error)
        status = "failed" if problem else "empty" if contents.has_events is False else "ok"
        if problem and (raw := [str(path) for path in written.remains if path.suffix == ".qdstrm"]):
            problem += f"; its raw data is in {', '.join(raw)}"
        if status == "empty" and not segment.metrics_only:
            problem = "no events were recorded; check --trace, or the job may still be starting"
        started, ended = contents.span or (segment.started, segment.ended or segment.started)
        warnings = [written.warning]
        if written.wants_metrics and status != "failed":
            warnings.append(self._missing_metrics(contents))
        if segment.metrics_only and status != "failed" and contents.has_metrics is False:
            status, problem = "empty", warnings.pop()
        if written.cut_at and ended > written.cut_at:
            maybe = "is" if contents.span else "may be"
            warnings.append(f"this capture range {maybe} cut short, as {written.outcome.why}")
        self._folder.update(
            segment,
            report=report and report.name,
            started=started,
            ended=ended,
            status=status,
            problem=problem,
            warning="; ".join(filter(None, warnings)) or None,
        )
        self._announce(segment, report, written.outcome)
        if report and status != "failed" and self._then:
            self._afterwards.submit(_logged, self._then, segment, report)

    def _missing_metrics(self, contents: Contents) -> str | None:
        if contents.has_metrics is not False:
            self.without_metrics = 0
            return None
        self.without_metrics += 1
        said = f" (nsys said: {contents.metrics_note})" if contents.metrics_note else ""
        return f"{NO_METRICS}, because nsys continued without them{said}; try `dsw-agent doctor`"

    def _why_no_report(self, written: Written) -> str:
        if strays := [str(path) for path in written.remains if path.suffix == ".nsys-rep"]:
            return f"{NOT_MOVED}, and is {', '.join(strays)}; move it to a safe place"
        if self._folder.space.free() < bytes_under(next(iter(written.remains), "")) + 1e6:
            return f"the disk that holds {self._folder.path} is full"
        if _PID_REUSED in one_line(written.output):
            return (
                "nsys wrote no report, because a process id was reused while it recorded; "
                "raise kernel.pid_max, or use a shorter --segment"
            )
        return f"nsys wrote no report, and said: {_quote(written.output)}"

    def _announce(self, segment: Segment, report: Path | None, outcome: Outcome) -> None:
        if segment.status != "ok" or not report:
            verdict = "failed" if segment.status == "failed" else "is empty"
            self._say(f"segment {segment.index} {verdict}: {segment.problem}.")
            return
        what = " of GPU metrics" * segment.metrics_only
        size = format_size(bytes_under(report))
        text = f"wrote {report.name}: {format_duration(segment.seconds)}{what}, {size}."
        if not outcome.ending.is_planned and segment is outcome.segment:
            text += f" It ended early: {outcome.why}."
        self._say(f"{text}\nWarning: {segment.warning}." if segment.warning else text)

    def _findings(self, report: Path) -> list[str]:
        """From here and not from the job, where nsys would trace its own export."""
        words = [sys.executable, "-I", "-m", "dsw_agent", "report", "--json", str(report)]
        call = Call(words, self._nsys.environment, stderr=2)
        with contextlib.suppress(ValueError):  # the `report` extra is not installed
            found = json.loads(call.result(_FINDINGS_SECONDS)[1]).get("findings", [])
            return [finding["message"] for finding in found]
        return []


def _quote(output: str) -> str:
    """nsys's words, without the dump of C++ objects that can follow them."""
    said = " ".join(line for line in output.splitlines() if not _PROGRESS.match(line))
    parts = [said.partition(_DUMP)[0], *_ERROR_TEXT.findall(one_line(said))]
    return textwrap.shorten(one_line(" ".join(parts)), _MAX_QUOTE_CHARACTERS) or "nothing"


def _logged(work: Callable[..., None], *arguments: object) -> None:
    try:
        work(*arguments)
    except Exception:  # an executor would keep it to itself
        write_stderr(traceback.format_exc())
