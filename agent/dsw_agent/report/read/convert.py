"""Has nsys and ncu turn their reports into files that can be read, a few ahead of the reader."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from textwrap import shorten

from dsw_agent.errors import AgentError
from dsw_agent.host.disk import Space
from dsw_agent.host.nsys.export import export
from dsw_agent.report.inputs import Unreadable, profiler_of
from dsw_agent.report.read import ncu, nsys
from dsw_agent.report.read.space import refusal, require

MAX_AT_ONCE = 4
# About how many times its report's size an export takes. The exporter watches the real limit.
_GROWTH = {"parquetdir": 3, "sqlite": 15}
_NSYS_MAGIC = b"NVIDIA Tegra Profiler Report"


class Conversions:
    """Exports `expected` ahead of time, as far as the cores and the disk space allow."""

    def __init__(self, expected: list[Path], space: Space) -> None:
        self._waiting = [path for path in expected if profiler_of(path) == "nsys"]
        self._started: dict[Path, Future[Path]] = {}
        self._space, self._kind, self._closed = space, "parquetdir", False
        self._pool = ThreadPoolExecutor(min(MAX_AT_ONCE, len(os.sched_getaffinity(0))))
        self._folders = contextlib.ExitStack()

    @contextlib.contextmanager
    def of(self, report: Path) -> Iterator[Path]:
        """The file to read. It is removed afterwards."""
        if profiler_of(report) == "ncu":
            converted = _import(report, self._folder())
        else:
            if report not in self._started:
                require(self._space, self._size(report))
                self._start(report)
            while self._has_room_for_more():
                self._start(self._waiting[0])
            converted = self._started.pop(report).result()
        try:
            yield converted
        finally:
            shutil.rmtree(converted.parent)

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown(cancel_futures=True)
        self._folders.close()

    def _folder(self) -> Path:
        """A private one: reports embed the job's environment."""
        folder = tempfile.TemporaryDirectory(prefix="dsw-agent-report-")
        return Path(self._folders.enter_context(folder))

    def _has_room_for_more(self) -> bool:
        if not self._waiting or len(self._started) >= MAX_AT_ONCE:
            return False
        return sum(map(self._size, [*self._started, self._waiting[0]])) <= self._space.left()

    def _start(self, report: Path) -> None:
        self._waiting = [path for path in self._waiting if path != report]
        self._started[report] = self._pool.submit(self._export, report, self._folder())

    def _size(self, report: Path) -> int:
        with contextlib.suppress(OSError):  # reported when its turn comes
            return _GROWTH[self._kind] * report.stat().st_size
        return 0

    def _export(self, report: Path, folder: Path) -> Path:
        program, kind = _program("nsys", report), self._kind
        tables = nsys.TABLES if kind == "parquetdir" else ()
        try:
            export(
                program, report, kind, folder / f"export.{kind}", tables, spare_bytes=self._spare
            )
        except AgentError as error:
            if error.code == "too_old" and kind != "sqlite":  # nsys 2023 has no Parquet
                self._kind = "sqlite"
                return self._export(report, folder)
            if error.code == "no_space":
                raise refusal(self._space, "its export grew too large and was stopped") from None
            words = shorten(str(error), 300).rstrip(".")
            raise Unreadable(
                f"nsys could not export it ({words}). {_likely_cause(report)}"
            ) from None
        return folder / f"export.{kind}"

    def _spare(self) -> float:
        return -1 if self._closed else self._space.left()


def _import(report: Path, folder: Path) -> Path:
    with (log := folder / "log").open("wb") as file:
        done = subprocess.run(
            [_program("ncu", report), "--import", report, *ncu.IMPORT_OPTIONS],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    if done.returncode:
        words = shorten(log.read_text(errors="replace"), 300).rstrip(":.")
        raise Unreadable(f"ncu could not import it ({words or f'exit code {done.returncode}'})")
    return log


def _program(name: str, report: Path) -> str:
    if (found := shutil.which(name)) is None:
        raise AgentError(
            f"{name} is not on PATH, and it is needed to read {report.name}.\n"
            f"Add the folder of the {name} that recorded it, or of a newer one, to PATH."
        )
    return os.path.abspath(found)


def _likely_cause(report: Path) -> str:
    with report.open("rb") as file:
        if file.read(len(_NSYS_MAGIC)) != _NSYS_MAGIC:
            return "It is not an Nsight Systems report"
    return "It may be truncated, or from a newer nsys than this one"
