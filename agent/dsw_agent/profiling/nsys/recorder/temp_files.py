"""A session's files in TMPDIR. nsys removes them only if none of its processes was killed."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

import psutil

from dsw_agent.host import processes
from dsw_agent.host.disk import bytes_under
from dsw_agent.host.processes import Process
from dsw_agent.profiling.nsys import binary
from dsw_agent.profiling.run_folder import make_private


class TempFiles:
    def __init__(self, temp: Path) -> None:
        self.raw: set[Path] = set()  # the open segment's data
        self._temp, self._mark = temp, f"dsw-agent-{os.urandom(6).hex()}"
        self._events: Path | None = None  # where the job's events pile up
        self._small: set[Path] = set()
        self._writers: list[Process] = []  # nsys names small files after them

    def locate(self, wrapper: int, helpers: list[Process]) -> None:
        """Learn where the session lives, now that it has a job."""
        child = processes.look_up(wrapper)
        self.expect_from(
            [*helpers, *filter(None, [child, child and processes.look_up(child.parent)])]
        )
        with contextlib.suppress(psutil.Error, OSError):
            environment = psutil.Process(wrapper).environ()
            configs = (v for k, v in environment.items() if re.fullmatch(r"QUADD_\w+_CONFIG", k))
            self._small.update(map(Path, configs))
            if events := binary.events_folder(self._temp, environment):
                # nsys makes the folder again when it is deleted, so a file of ours shows that.
                (events / self._mark).touch()
                self._events = events

    def expect_from(self, writers: list[Process]) -> None:
        self._writers += writers

    def damage(self) -> str | None:
        if not self._events or (self._events / self._mark).exists():
            return None
        cause = "by a cleaner or by another version of nsys with the same TMPDIR"
        return f"nsys's files in {self._temp} were deleted, {cause}"

    def collected_bytes(self, helper: Process | None) -> int:
        with contextlib.suppress(psutil.Error):
            opened = (
                {Path(f.path) for f in psutil.Process(helper.pid).open_files()} if helper else ()
            )
            self._small.update(path for path in opened if path.suffix == ".qdlog")
            for path in opened:
                if path.suffix == ".qdstrm" and path not in self.raw:
                    self.raw.add(path)
                    make_private(path)
        return sum(bytes_under(path) for path in (self._events, *self.raw) if path)

    def writable(self, output: Path) -> Path:
        """nsys hangs on a path with a quote or a newline, so it gets a link to such a folder."""
        if str(output).isprintable() and not re.search(r'["\\]', str(output)):
            return output
        if (link := self._temp / self._mark) not in self._small:
            link.symlink_to(output.parent)
            self._small.add(link)
        return link / output.name

    def await_writers(self) -> None:
        until = time.monotonic() + 5
        while any(map(processes.is_running, self._writers)) and time.monotonic() < until:
            time.sleep(0.02)

    def remove(self) -> None:
        if self._events:
            shutil.rmtree(self._events, ignore_errors=True)
        shared = self._temp / "nvidia/nsight_systems"
        for writer in self._writers:
            self._small.update(shared.glob(f"NSys-agent-instance-{writer.pid}-*"))
            self._small.update(shared.glob(f"NSys-*_status_{writer.pid}-*"))
        for path in self._small:
            with contextlib.suppress(OSError):
                path.unlink()
