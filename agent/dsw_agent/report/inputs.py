"""Turns the paths on the command line into the list of reports to read."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from dsw_agent.errors import UsageError
from dsw_agent.profiling import manifest
from dsw_agent.report.model import Run, Segment
from dsw_agent.text import printable

PROFILER_OF = {
    ".nsys-rep": "nsys",
    ".qdrep": "nsys",
    ".sqlite": "nsys",
    ".ncu-rep": "ncu",
    ".ncu-repz": "ncu",
    ".json": "torch",
    ".gz": "torch",
}
ENDINGS = ", ".join(PROFILER_OF).replace(".gz", ".json.gz")
# After a report's stem. `nsys export` and NVIDIA's recipes name a Parquet folder in these ways.
_EXPORT_ENDINGS = (".parquetdir", "_pqtdir", "_parquet", ".parquet", ".sqlite")
_LOOKS_LIKE_A_REPORT = re.compile(
    r"\.(nsys-rep|qdrep|qdstrm|sqlite3?|ncu-repz?|nsight-cuprof-report|nvvp|nvprof|arrows|arrowdir)"
    r"(\.\w+)?$|\.json(\.gz)?$",
    re.IGNORECASE,
)
_UNFINISHED = {"recording": "still being recorded", "writing": "still being written"}
_JOB_MAY_HAVE_ENDED = (None, "job_exit", "profiler_lost", "error")


class Unreadable(Exception):
    """One report cannot be used. The message says why, and the others are read all the same."""


class NoTrace(Unreadable):
    """A JSON file that is something else. In a folder, that is no problem."""


@dataclass
class Source:
    """One report, with what its manifest says about it."""

    segment: Segment
    run: Path | None = None  # the manifest's folder
    job_continued: bool | None = None  # after the segment; None without a manifest
    from_folder: bool = False  # the user did not name this file
    metrics_only: bool = False  # to be joined to the segments of its time
    host: str | None = None
    rank: int | None = None
    exact_times: bool = False  # the first release noted the times of the slot instead


@dataclass
class Inputs:
    sources: dict[Path, Source] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    command: list[str] = field(default_factory=list)  # the job's, where known
    moments: list[float] = field(default_factory=list)  # when runs began and ended
    warnings: list[str] = field(default_factory=list)
    named: list[Path] = field(default_factory=list)  # as the user gave them
    attached: Path | None = None  # the folder of an `attach` run, which is read by itself

    @property
    def usable(self) -> list[Path]:
        return [path for path, source in self.sources.items() if source.segment.problem is None]

    @property
    def joined(self) -> list[Path]:
        """Reports of GPU metrics alone, in a run that has a trace for them."""
        sources = {path: self.sources[path] for path in self.usable}
        traced = {source.run for source in sources.values() if not source.metrics_only}
        return [path for path, each in sources.items() if each.metrics_only and each.run in traced]

    @property
    def to_read(self) -> list[Path]:
        joined = set(self.joined)
        return [path for path in self.usable if path not in joined]

    @property
    def profiler(self) -> str:
        if self.attached:
            return "attach"
        profilers = set(map(profiler_of, self.usable))
        if "ncu" in profilers and len(profilers) > 1:
            raise UsageError(
                "nsys and ncu reports cannot be added up, since ncu replays each kernel alone.\n"
                "Run `report` on each kind separately."
            )
        return next((name for name in ("ncu", "nsys", "torch") if name in profilers), "nsys")


def profiler_of(path: Path) -> str | None:
    if path.suffix == ".gz" and not path.name.endswith(".json.gz"):
        return None
    return "nsys" if _is_parquet(path) else PROFILER_OF.get(path.suffix)


def needs_converting(path: Path) -> bool:
    return not is_export(path) and profiler_of(path) != "torch"


def is_export(path: Path) -> bool:
    return path.suffix == ".sqlite" or _is_parquet(path)


def exports_of(report: Path) -> list[Path]:
    """The exports that lie beside a report, the quickest to read first."""
    if report.suffix not in (".nsys-rep", ".qdrep"):
        return []
    named = (report.with_name(report.stem + ending) for ending in _EXPORT_ENDINGS)
    return [path for path in named if path.exists() and is_export(path)]


def find(paths: list[Path]) -> Inputs:
    inputs = Inputs(named=paths)
    for path in paths:
        if path.name == manifest.FILE_NAME and path.exists():
            _add_run(inputs, path.parent)
        elif folder := _run_behind(path):
            _add_run(inputs, folder)
        elif not path.exists():
            raise UsageError(f"{path} does not exist.")
        elif path.is_dir() and not _is_parquet(path):
            _add_folder(inputs, path)
        else:
            _add_file(inputs, path)
    _drop_exports_of_given_reports(inputs)
    if inputs.attached and (
        len(inputs.runs) > 1 or any(s.run != inputs.attached for s in inputs.sources.values())
    ):
        raise UsageError(
            "an `attach` run cannot be added to other recordings.\n"
            "Run `report` on each, or compare two with --against."
        )
    return inputs


def _is_parquet(path: Path) -> bool:
    return (path / "StringIds.parquet").is_file()


def _run_behind(path: Path) -> Path | None:
    """The run that was given `-o out`, unless `path` is a report or a folder of its own."""
    if (folder := manifest.find_run(path)) is None or not path.exists():
        return folder
    if path.is_symlink() and not path.is_dir():  # as earlier releases left `out.nsys-rep`
        return folder if path.resolve().parent == folder.resolve() else None
    if folder == path or not path.is_dir():
        return None if profiler_of(path) else folder
    # `out` can be the job's own folder, with whatever JSON it writes.
    has_reports = any(profiler_of(each) != "torch" for each in _reports_in(path))
    return None if has_reports or _is_parquet(path) else folder


def _add_run(inputs: Inputs, folder: Path) -> None:
    read = (source.run for source in inputs.sources.values() if source.segment.started)
    if folder.resolve() in (*read, inputs.attached):
        return
    run = manifest.load(folder)
    if run.profiler == "attach":
        inputs.attached = folder.resolve()
        inputs.warnings += run.missing
    elif not run.segments:
        ended = "" if run.exit_code is None else f", with exit code {run.exit_code}"
        raise UsageError(
            f"the run in {folder} has recorded no segment (its state is {run.state}{ended})."
        )
    name = printable(str(folder))
    facts = run.state, run.exit_code, run.note, run.host, run.gpus, run.profiler_version
    inputs.runs.append(Run(name, *facts))
    inputs.command = inputs.command or run.command
    inputs.moments += [run.started, run.ended or run.started]
    known = set()
    for entry in run.segments:
        path = folder / (entry.report or manifest.segment_stem(entry.index))
        known |= {path.stem, manifest.segment_stem(entry.index)}
        problem = entry.problem or _UNFINISHED.get(entry.status, f"its status is {entry.status}")
        source = _source(path, None if entry.status == "ok" else problem, entry)
        # A killed run cannot say when each of its capture ranges was, but their reports can.
        if entry.ended_by != "error" or "." not in path.stem:
            source.segment.started, source.segment.ended = entry.started, entry.ended
        source.host, source.rank = run.host, run.rank
        source.exact_times = run.profiler_version is not None
        inputs.sources[_key(path)] = source
        if entry.warning and entry.status == "ok":
            inputs.warnings.append(f"{source.segment.report}: {entry.warning}")
    for path in _reports_in(folder):
        if not path.name.startswith(tuple(known)) and profiler_of(path) != "torch":
            inputs.warnings.append(
                printable(f"{path} is left out: the run's manifest does not list it.")
            )


def _add_folder(inputs: Inputs, folder: Path) -> None:
    reports = _reports_in(folder)
    runs = sorted(file.parent for file in folder.glob(f"*/{manifest.FILE_NAME}"))
    if not reports:
        hint = f"\nIt holds runs. Name one of them, such as {runs[0]}." if runs else ""
        raise UsageError(f"{folder} holds neither a {manifest.FILE_NAME} nor any report.{hint}")
    for path in reports:
        _add_file(inputs, path)
        inputs.sources[_key(path)].from_folder = True
    linked = {path.resolve().parent for path in reports}
    linked |= {path.resolve().with_suffix(manifest.FOLDER_SUFFIX) for path in reports}
    inputs.warnings += [
        printable(f"{run} is left out: it is a run of its own. Name it to read it.")
        for run in runs
        if run.resolve() not in linked
    ]


def _reports_in(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    found = [path for path in paths if _LOOKS_LIKE_A_REPORT.search(path.name) or _is_parquet(path)]
    # Beside Nsight's reports, JSON files are settings and results.
    return [path for path in found if profiler_of(path) != "torch"] or found


def _add_file(inputs: Inputs, path: Path) -> None:
    """A report that is named by itself. It may be one segment of a run."""
    run = None
    if (path.parent / manifest.FILE_NAME).is_file():
        try:
            run = manifest.load(path.parent)
        except UsageError as error:
            inputs.warnings.append(printable(str(error)))
    entries = run.segments if run else []
    entry = next((e for e in entries if Path(e.report or "").stem == path.stem), None)
    source = inputs.sources.setdefault(_key(path), _source(path, None, entry))
    if run and entry:
        source.host, source.rank = run.host, run.rank


def _source(path: Path, problem: str | None, entry: manifest.Segment | None) -> Source:
    problem = problem.replace("\n", " ") if problem else _problem_with(path)
    segment = Segment(printable(str(path)), problem=problem)
    if entry is None:
        return Source(segment)
    segment.note = entry.note
    continued = entry.ended_by not in _JOB_MAY_HAVE_ENDED
    return Source(segment, path.parent.resolve(), continued, metrics_only=entry.metrics_only)


def _key(path: Path) -> Path:
    """A file that is named twice counts once. A link keeps its name, which tells the kind."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _problem_with(path: Path) -> str | None:
    if _is_parquet(path) or exports_of(path):
        return None
    if path.suffix == ".qdstrm":
        return "a raw stream that nsys did not finish; its QdstrmImporter makes a report of it"
    if profiler_of(path) is None:
        return f"not a report that can be read: its name ends in none of {ENDINGS}"
    if not path.is_file():
        return "not a regular file" if path.exists() else "the file is missing"
    return None if path.stat().st_size else "the file is empty"


def _drop_exports_of_given_reports(inputs: Inputs) -> None:
    """`report out/*` names both a report and its export, which must not count twice."""
    for path in inputs.usable:
        for export in filter(inputs.sources.__contains__, exports_of(path)):
            name = inputs.sources.pop(export).segment.report
            inputs.warnings.append(
                f"{name} is skipped as a separate input: "
                f"it is named as an export of {inputs.sources[path].segment.report}."
            )
