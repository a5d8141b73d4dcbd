"""A run's folder: its lock, its manifest, its share of the disk, and the copies of its reports.

Users keep files of their own in and beside it, so only what the run provably made is ever touched.
"""

import contextlib
import fcntl
import filecmp
import itertools
import os
import re
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from dsw_agent.client.gpus import Selection
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.host.disk import Space, bytes_under
from dsw_agent.profiling import manifest
from dsw_agent.profiling.manifest import FILE_NAME, LOCK_NAME, Manifest, Segment, segment_stem
from dsw_agent.protocol import Message
from dsw_agent.text import say
from dsw_agent.units import format_size

LOG_NAME = "run.log"

_OTHER_FILES = (FILE_NAME, f".{FILE_NAME}.new", LOG_NAME)
_PIECE = r"piece-[0-9]{6,}\.json\.gz"  # of `attach`
_DEFAULT_SHARE = 1 / 4  # of the free space, so that the job can still save a checkpoint
_LOCK_TRIES = 10  # a reader holds the lock for an instant
_BALLAST_BYTES = 16 * 1024  # in the lock, and freed for the last manifest if the disk is full
_SAVING = threading.RLock()


class Names(NamedTuple):
    folder: Path
    plain: Path | None = None  # what the plain profiler would call its files, without their suffix
    force: bool = False
    force_flag: str = ""


def new_manifest(
    profiler: str,
    version: str | None,
    job: list[str],
    note: str,
    gpus: list[str],
    rank: int | None = None,
) -> Manifest:
    return Manifest(
        profiler=profiler,
        profiler_version=version,
        note=_as_text(note),
        command=list(map(_as_text, job)),
        host=socket.gethostname(),
        rank=rank,
        gpus=gpus,
        started=time.time(),
    )


def gpu_names(selection: Selection | None, status: Message | None) -> list[str]:
    """For the manifest. Without a daemon to ask, NVML is asked."""
    if selection:
        return list(selection.names)
    if status:
        return [gpu["name"] for gpu in status["gpus"]]
    from dsw_agent.host import gpus  # slow to import

    return [gpu.name for gpu in gpus.inventory(timeout_seconds=5).gpus]


def check(names: Names) -> None:
    """Raise now what `RunFolder.take` would raise."""
    folder = names.folder
    present = os.listdir(folder) if folder.is_dir() else os.path.lexists(folder)
    if present and not ((folder / LOCK_NAME).exists() or _earlier_run(folder)):
        raise UsageError(f"{folder} exists and is not a run's folder.\nName a new one with --out.")
    if manifest.is_owned(folder):
        raise _in_use(folder)
    _check_earlier_run(names)


def make_private(path: Path) -> None:
    """Reports hold the job's environment, and the profilers let everyone read them."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            for inner in path.iterdir():
                make_private(inner)
        path.chmod(0o700 if path.is_dir() else 0o600)


class RunFolder:
    """Any thread may call its methods. A disk that refuses the manifest does not stop the run.

    `lock` is a descriptor. The run counts as alive while any process keeps it open.
    """

    def __init__(self, names: Names, record: Manifest, max_disk: int | None, created: bool) -> None:
        self.names, self.path, self.manifest = names, names.folder, record
        self.lock, self._created = _lock(self.path), created
        self.space, self._max_disk = Space(self.path), max_disk
        self.max_bytes = max_disk or self.space.free() * _DEFAULT_SHARE
        self.warn: Callable[[str], None] = say
        self._reserved: set[int] = set()
        self._unsaved = False

    @classmethod
    def take(cls, names: Names, record: Manifest, max_disk: int | None = None) -> "RunFolder":
        check(names)
        folder, created = names.folder, not names.folder.exists()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            taken = cls(names, record, max_disk, created)
            _move_earlier_run(names)
            record.save(folder)
        except OSError as error:
            raise AgentError(f"cannot write to the folder {folder}: {error.strerror}.") from None
        return taken

    @property
    def log(self) -> Path:
        return self.path / LOG_NAME

    def file(self, index: int, suffix: str = "") -> Path:
        return self.path / f"{segment_stem(index)}{suffix}"

    def report(self, index: int) -> Path:
        return self.file(index, self.manifest.report_suffix)

    # Its share of the disk.

    def size_bytes(self) -> int:
        prefixes = ("segment-", "piece-", *_OTHER_FILES)
        return sum(bytes_under(p) for p in self.path.glob("*") if p.name.startswith(prefixes))

    def spare_bytes(self) -> float:
        return min(self.max_bytes - self.size_bytes(), self.space.left())

    def limit_in_words(self) -> str:
        default = "" if self._max_disk else " (by default, a quarter of the space that was free)"
        return f"--max-disk {format_size(self.max_bytes)}{default}"

    # Its manifest.

    def reserve_index(self) -> int:
        """The first that no segment has, and whose names no file of the user's has."""
        with _SAVING:
            named = (
                re.match(r"segment-([0-9]+)(\.|_\w+dir$)", p.name) for p in self.path.glob("*")
            )
            taken = self._reserved | {int(match[1]) for match in named if match}
            index = next(index for index in itertools.count(1) if index not in taken)
            self._reserved.add(index)
            return index

    def add(self, segment: Segment) -> Segment:
        with _SAVING:
            self._reserved.add(segment.index)
            segments = [*self.manifest.segments, segment]
            self.manifest.segments = sorted(segments, key=lambda each: each.index)
            self.save()
        return segment

    def drop(self, segment: Segment) -> None:
        with _SAVING:
            self._reserved.discard(segment.index)
            self.manifest.segments = [s for s in self.manifest.segments if s is not segment]
            self.save()

    def update(self, segment: Segment, **changes: object) -> None:
        with _SAVING:
            for field, value in changes.items():
                setattr(segment, field, _as_text(value) if isinstance(value, str) else value)
            self.save()

    def save(self) -> None:
        with _SAVING:
            try:
                if not self.path.exists():  # the job, or a cleaner, has deleted it
                    self.path.mkdir(mode=0o700, parents=True)
                if self.manifest.state == "running" and not (self.path / LOCK_NAME).exists():
                    self.lock = _lock(self.path)
                self.manifest.save(self.path)
                self._unsaved = False
            except OSError as error:
                if not self._unsaved:
                    self.warn(f"cannot write {self.path / FILE_NAME}: {error.strerror}.")
                self._unsaved = True

    def finish(self, state: str, exit_code: int | None, job_span: Iterable[float] = ()) -> None:
        """The run spans its job and segments, and not the queue before or the writing after."""
        record = self.manifest
        times = [*job_span, *(t for s in record.segments for t in (s.started, s.ended) if t)]
        with _SAVING:
            record.started = min(times, default=record.started)
            record.ended = max(times, default=time.time())
            record.state, record.exit_code = state, exit_code
            with contextlib.suppress(OSError):
                os.ftruncate(self.lock, 0)
            self.save()
            if not self._unsaved:  # otherwise the free lock shows that the run has ended
                (self.path / LOCK_NAME).unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove a run in which nothing happened."""
        with contextlib.suppress(OSError):
            for name in (*_OTHER_FILES, LOCK_NAME):
                (self.path / name).unlink(missing_ok=True)
            if self._created:
                self.path.rmdir()

    # The files that the plain profiler would write.

    def publish(self, segments: Mapping[str, Segment | None], suffixes: Iterable[str]) -> None:
        """Keys are "", or ".1" and so on. None stands for a name that no one report deserves.

        They are copies, since a profiler would write through a link and replace the run's report.
        """
        if not self.names.plain:
            return
        for (number, segment), suffix in itertools.product(segments.items(), suffixes):
            name = Path(f"{self.names.plain}{number}{suffix}")
            made = filter(None, [segment.report, *segment.exports] if segment else [])
            source = next((self.path / each for each in made if each.endswith(suffix)), None)
            there = f" This run's is {source}." if source else ""
            try:
                if self.names.force:
                    _remove(name)
                if os.path.lexists(name):
                    self.warn(
                        f"warning: {name} exists already and is kept. It is not from this run."
                        f"{there}\nAdd `{self.names.force_flag}` to the profiler's flags next time."
                    )
                elif source and bytes_under(source) > self.spare_bytes():
                    self.warn(f"there is no space for {name} within the run's limit.{there}")
                elif source and source.exists():
                    _copy(source, name)
            except OSError as error:
                self.warn(f"cannot write {name}: {error.strerror}.{there}")


def _copy(source: Path, name: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".dsw-agent-", dir=name.parent) as drafts:
        draft = Path(drafts, name.name)
        shutil.copytree(source, draft) if source.is_dir() else shutil.copy2(source, draft)
        draft.rename(name)


def _remove(path: Path) -> None:
    if path.name.endswith("dir") and path.is_dir() and not path.is_symlink():  # an export
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _move_earlier_run(names: Names) -> None:
    folder = names.folder
    _check_earlier_run(names)  # again, now that nobody else can finish one here
    files = _files_of(folder, _earlier_run(folder))
    for copy in _copies(names, files):
        copy.unlink()
    if any(path.name != FILE_NAME for path in files):
        places = (Path(f"{folder}.old{number}") for number in itertools.count(1))
        aside = next(place for place in places if not os.path.lexists(place))
        aside.mkdir(mode=0o700)
        for path in sorted(files, key=lambda path: path.name == FILE_NAME):
            path.rename(aside / path.name)
        say(f"moved the earlier run to {aside}.")


def _files_of(folder: Path, run: Manifest | None) -> list[Path]:
    segments = run.segments if run else []
    listed = {*_OTHER_FILES, *(name for s in segments for name in (s.report, *s.exports))}
    stems = {segment_stem(segment.index) for segment in segments}

    def is_ours(name: str) -> bool:
        raw = re.fullmatch(r"(segment-[0-9]+)(\.[0-9]+)?\.(nsys-rep|ncu-rep|qdstrm|log)", name)
        is_piece = run and run.profiler == "attach" and re.fullmatch(rf"{_PIECE}|\.piece-.*", name)
        return bool(name in listed or (raw and raw[1] in stems) or is_piece)

    return [path for path in folder.iterdir() if is_ours(path.name)]


def _copies(names: Names, files: list[Path]) -> list[Path]:
    """The files under the plain names that are still what an earlier run put there."""
    if not names.plain:
        return []
    found = []
    originals = [file for file in files if file.name.startswith("segment-") and file.is_file()]
    for path in names.plain.parent.glob("*"):
        if match := re.fullmatch(rf"{re.escape(names.plain.name)}(\.[0-9]+)?(\.[\w-]+)", path.name):
            alike = (file for file in originals if file.suffix == match[2])
            if path.is_file() and any(filecmp.cmp(path, file) for file in alike):
                found.append(path)
    return found


def _earlier_run(folder: Path) -> Manifest | None:
    try:
        return manifest.load_as_written(folder)
    except UsageError:
        return None


def _check_earlier_run(names: Names) -> None:
    """A run that was killed or recorded nothing is moved aside without being asked."""
    earlier = _earlier_run(names.folder)
    if not earlier or earlier.state == "running" or names.force:
        return
    if earlier.good_segments or any(re.fullmatch(_PIECE, n) for n in os.listdir(names.folder)):
        force = f", or add `{names.force_flag}` to the profiler's flags to move that run aside"
        raise UsageError(
            f"{names.folder} holds an earlier run.\n"
            f"Name a new folder with --out{force if names.force_flag else ''}."
        )


def _lock(folder: Path) -> int:
    lock = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    for _ in range(_LOCK_TRIES):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(lock, bytes(_BALLAST_BYTES))
        except BlockingIOError:
            time.sleep(0.02)
            continue
        except OSError:  # some network mounts have no locks
            pass
        return lock
    os.close(lock)
    raise _in_use(folder)


def _in_use(folder: Path) -> UsageError:
    return UsageError(f"{folder} belongs to a live run.\nName a new folder with --out.", "in_use")


def _as_text(text: str) -> str:
    """Arguments and paths may hold bytes that are no text, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()
