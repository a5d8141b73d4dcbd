"""`manifest.json`: what a run's folder holds. Users keep these, so fields are only ever added."""

import fcntl
import os
import re
from pathlib import Path

import msgspec

from dsw_agent.errors import UsageError
from dsw_agent.units import format_size

FORMAT = 1
FILE_NAME = "manifest.json"
LOCK_NAME = ".dsw-agent.lock"  # locked for as long as the run lives
REPORT_SUFFIX = re.compile(r"\.(nsys-rep|qdrep|qdstrm|ncu-repz?|nsight-cuprof-report)$")
FOLDER_SUFFIX = ".run"  # the job may use the plain name itself
MAX_BYTES = 64 * 10**6  # over 100,000 segments
# Per launcher, the variable with a process's rank in the whole job, and the one that counts them.
RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}

_MAY_BE_CUT = "the run was killed, so this capture range may be cut short, and later ones are lost"


class Segment(msgspec.Struct, kw_only=True):
    index: int
    report: str | None = None  # relative to the folder
    exports: list[str] = []  # the files made from it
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
    profiler: str  # "nsys", "ncu" or "attach"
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
    def report_suffix(self) -> str:
        return ".ncu-rep" if self.profiler == "ncu" else ".nsys-rep"

    @property
    def good_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.status == "ok"]

    def save(self, folder: Path) -> None:
        """Replace the file atomically, so that a reader never sees half of it."""
        draft = folder / f".{FILE_NAME}.new"
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        draft.replace(folder / FILE_NAME)


class _Header(msgspec.Struct):
    format: int


def segment_stem(index: int) -> str:
    return f"segment-{index:03}"


def reports_of(stem: Path, suffix: str = ".nsys-rep") -> list[Path]:
    """A segment's report, or the numbered ones that nsys writes for its capture ranges."""
    pattern = re.compile(rf"{stem.name}(\.[0-9]+)?{suffix}")
    found = (path for path in stem.parent.glob(f"{stem.name}.*") if pattern.fullmatch(path.name))
    return sorted(found, key=lambda path: (len(path.name), path.name))


def load(folder: Path) -> Manifest:
    """The run as it really is: one whose process was killed has failed, and keeps its reports."""
    # Asked first, since the owner may finish meanwhile. Runs of the first release have no lock.
    abandoned = (folder / LOCK_NAME).exists() and not is_owned(folder)
    run = load_as_written(folder)
    if run.state == "running" and abandoned:
        run.state = "failed"
        for segment in [each for each in run.segments if each.status in ("recording", "writing")]:
            _settle(run, segment, folder)
    return run


def load_as_written(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            most = format_size(MAX_BYTES)
            raise UsageError(f"cannot read {path}: a manifest is a file of up to {most}.")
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


def find_run(path: Path | str) -> Path | None:
    """The folder of the latest run that was given `-o out`, from `out` or `out.nsys-rep`.

    That is `out.run`, or `out` for `--out out` and for earlier releases. A job can have its own
    `out/manifest.json`.
    """
    plain = REPORT_SUFFIX.sub("", str(path))
    files = [Path(name, FILE_NAME) for name in (plain + FOLDER_SUFFIX, plain)]
    files = [file for file in files if os.path.isfile(file)]
    if len(files) == 2:
        try:
            return max((file.parent for file in files), key=lambda f: load_as_written(f).started)
        except UsageError:
            pass
    return files[0].parent if files else None


def _settle(run: Manifest, segment: Segment, folder: Path) -> None:
    segment.ended_by = segment.ended_by or "error"
    reports = reports_of(folder / segment_stem(segment.index), run.report_suffix)
    if not reports:
        segment.status, segment.report = "failed", None
        segment.problem = "the run was killed before this report was written"
        return
    segment.status, segment.report = "ok", reports[0].name
    segment.ended = segment.ended or max(segment.started, reports[-1].stat().st_mtime)
    segment.warning = "the run was killed before it checked this report"
    last = max(each.index for each in run.segments)
    for index, report in enumerate(reports[1:], last + 1):
        run.segments.append(msgspec.structs.replace(segment, index=index, report=report.name))
    if reports[-1].stem != segment_stem(segment.index):
        run.segments[-1 if reports[1:] else run.segments.index(segment)].warning = _MAY_BE_CUT
