"""`manifest.json`: what a run's folder holds. Users keep these, so fields are only ever added."""

import fcntl
import re
from pathlib import Path

import msgspec

from dsw_agent.errors import UsageError

FORMAT = 1
FILE_NAME = "manifest.json"
LOCK_NAME = ".dsw-agent.lock"  # locked for as long as the run lives
REPORT_SUFFIX = re.compile(r"\.(nsys-rep|qdrep|qdstrm|ncu-repz?|nsight-cuprof-report)$")
FOLDER_SUFFIX = ".run"  # for a run whose plain name is in use


class Segment(msgspec.Struct, kw_only=True):
    index: int
    report: str | None = None  # relative to the folder
    started: float
    ended: float | None = None
    status: str = "recording"  # then "writing", then "ok", "empty" or "failed"
    ended_by: str | None = None
    problem: str | None = None  # why it is empty or failed
    warning: str | None = None  # what it lacks, or why it may be incomplete
    note: str = ""  # of the capture that asked for it
    metrics_only: bool = False  # GPU metrics from an nsys with no job, to be joined by time

    @property
    def seconds(self) -> float:
        return max(0.0, (self.ended or self.started) - self.started)


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    profiler: str  # "nsys" or "ncu"
    profiler_version: str | None = None
    note: str = ""
    command: list[str] = []  # the job's
    host: str | None = None
    rank: int | None = None  # if the job is one rank of several
    gpus: list[str] = []  # their names
    state: str = "running"  # then "finished" or "failed"
    exit_code: int | None = None
    started: float
    ended: float | None = None
    missing: list[str] = []  # the views that `attach` lacks, each with why and how to get it
    segments: list[Segment] = []

    @property
    def good_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.status == "ok"]

    @property
    def recorded_seconds(self) -> float:
        return sum(segment.seconds for segment in self.good_segments)

    def save(self, folder: Path) -> None:
        """Replace the file atomically, so that a reader never sees half of it."""
        draft = folder / f".{FILE_NAME}.new"
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(folder / FILE_NAME)


class _Header(msgspec.Struct):
    format: int


def segment_stem(index: int) -> str:
    return f"segment-{index:03}"


def load(folder: Path) -> Manifest:
    """The run as it really is: one whose process was killed has failed, and keeps its reports."""
    # Asked first, since the owner may finish meanwhile. Runs of the first release have no lock.
    abandoned = (folder / LOCK_NAME).exists() and not is_owned(folder)
    run = load_as_written(folder)
    if run.state == "running" and abandoned:
        run.state = "failed"
        for segment in run.segments:
            if segment.status in ("recording", "writing"):
                _settle(segment, folder / f"{segment_stem(segment.index)}.{run.profiler}-rep")
    return run


def load_as_written(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            message = f"{path} has format {found}, from a newer dsw-agent. Upgrade this one."
            raise UsageError(message)
        return msgspec.json.decode(text, type=Manifest)
    except (OSError, UnicodeError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def is_owned(folder: Path) -> bool:
    """Whether a live run holds the folder's lock."""
    try:
        with open(folder / LOCK_NAME, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def find_run(path: Path) -> Path | None:
    """The folder of the latest run that was given `-o out`, from `out` or `out.nsys-rep`."""
    plain = REPORT_SUFFIX.sub("", str(path))
    files = (Path(name, FILE_NAME) for name in (plain, plain + FOLDER_SUFFIX))
    latest = max(filter(Path.is_file, files), key=lambda file: file.stat().st_mtime, default=None)
    return latest and latest.parent


def _settle(segment: Segment, report: Path) -> None:
    segment.ended_by = segment.ended_by or "error"
    if report.is_file():
        segment.status, segment.report = "ok", report.name
        segment.ended = segment.ended or max(segment.started, report.stat().st_mtime)
        segment.warning = "the run was killed before it checked this report"
    else:
        segment.status, segment.report = "failed", None
        segment.problem = "the run was killed before this report was written"
