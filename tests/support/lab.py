"""A folder with its own TMPDIR and its own live runs, in which real nsys profiles small jobs."""

import contextlib
import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import nsys_gpu
from support.nsight import NO_CPU_DATA
from support.tools import DSW_AGENT, ROOT, missing_tool, until


class Profile:
    """A `dsw-agent profile` that has been started, recording into `out.run`."""

    def __init__(self, lab, words, **options):
        self.folder = lab.path / "out.run"
        self._lab = lab
        self._stdout, self._stderr = lab.path / "stdout", lab.path / "stderr"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.process = subprocess.Popen(list(map(str, words)), **streams | options)

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def log(self):
        return (self.folder / "run.log").read_text()

    @property
    def manifest(self):
        try:
            return json.loads((self.folder / "manifest.json").read_text())
        except FileNotFoundError:
            return {"segments": [], "state": None}

    def segments(self, status=None):
        return [s for s in self.manifest["segments"] if status in (None, s["status"])]

    def until_segments(self, count, status="ok", timeout=120):
        until(lambda: len(self.segments(status)) >= count, timeout)
        return self.segments(status)

    def until_recording(self):
        """Wait until the job is past its start-up, inside an open segment."""
        until((self._lab.path / "pid").exists)
        self.until_segments(1, "recording")

    def until_said(self, text):
        until(lambda: text in self.stderr)

    def job(self):
        until((self._lab.path / "pid").exists)
        return psutil.Process(int((self._lab.path / "pid").read_text()))

    def wait(self):
        return self.process.wait(150)

    def finish(self):
        (self._lab.path / "end").touch()
        return self.wait()

    def query(self, segment, sql):
        database = self._lab.path / f"{segment['index']}.sqlite"
        if not database.exists():
            export = [self._lab.nsys, "export", "-t", "sqlite", "-l", "false", "-o", database]
            report = self.folder / segment["report"]
            subprocess.run([*export, report], check=True, capture_output=True)
        with contextlib.closing(sqlite3.connect(database)) as connection:
            return connection.execute(sql).fetchall()

    def ranges(self, segment):
        """The name and the Unix time of each NVTX range that began and ended in a segment."""
        return self.query(
            segment,
            "SELECT coalesce(text, value), (utcEpochNs + start) / 1e9"
            " FROM TARGET_INFO_SESSION_START_TIME, NVTX_EVENTS LEFT JOIN StringIds ON id = textId"
            " WHERE eventType = 59 AND end > start",
        )

    def names(self, segment):
        return {name for name, _ in self.ranges(segment)}


def _unshared(*words):
    prefix = ["unshare", "--map-root-user", *words]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        missing_tool("this user may not mount in a namespace of its own")
    return prefix


class Lab:
    def __init__(self, path):
        self.path, self.temp = path, path / "tmp"
        self.nsys = shutil.which("nsys")
        self.runs = []
        self.temp.mkdir()

    def job(self, name, *words):
        return [sys.executable, str(ROOT / "tests/profiling/nsys/jobs" / f"{name}.py"), *words]

    def line(self, flags="", job=None):
        sample = () if "sample" in flags else NO_CPU_DATA
        line = [self.nsys, "profile", "-t", "nvtx", *sample, "-o", "out", *shlex.split(flags)]
        return [*line, *(job or self.job("steady"))]

    def profile(self, options="", flags="", job=None, prefix=(), **popen):
        return self.start([*shlex.split(options), "--", *self.line(flags, job)], prefix, **popen)

    def start(self, words, prefix=(), **popen):
        self.runs.append(Profile(self, [*prefix, DSW_AGENT, "profile", *words], **popen))
        return self.runs[-1]

    def spoil_nsys(self, script):
        """Put a few lines of sh in front of the real nsys, for failures that need a GPU."""
        wrapper = self.path / "nsys"
        wrapper.write_text(f'#!/bin/sh\n{script}\nexec {shlex.quote(self.nsys)} "$@"\n')
        wrapper.chmod(0o755)
        self.nsys = str(wrapper)

    def spoil_importer(self, script):
        """The same for the program with which nsys makes a report. In `script`, `fail "$@"` has
        the real one fail. nsys looks for it beside its own file, so that must be a copy."""
        host, copy = Path(self.nsys).resolve().parents[1], self.path / "host"
        shutil.copytree(host, copy, copy_function=os.symlink)
        (nsys := copy / "target-linux-x64/nsys").unlink()
        self.nsys = str(shutil.copy(self.nsys, nsys))
        (importer,) = copy.glob("*/QdstrmImporter")
        real = shlex.quote(str(importer.resolve()))
        importer.unlink()
        importer.write_text(
            f"#!/bin/sh\ncd {shlex.quote(str(self.path))}\n"
            f'fail() {{ head -c 3000 "$2" > cut; shift 2; exec {real} --input-file cut "$@"; }}\n'
            f'[ "$1" = --version ] || {{ {script}\n}}\nexec {real} "$@"\n'
        )
        importer.chmod(0o755)

    def with_gpus(self, agent, **settings):
        """From now on nsys has GPUs, whose counters are busy whenever AMPerf collects."""
        self.nsys = nsys_gpu.install(self.path / "gpu", self.nsys, agent.amperf, **settings)

    def metrics_at_each_start(self):
        return [start["devices"] for start in nsys_gpu.starts(self.path / "gpu")]

    def small_disk(self, folder, size):
        """A prefix under which `folder` is a disk of this size, for that command alone."""
        folder.mkdir(exist_ok=True)
        mount = f'mount -t tmpfs -o size={size} none {shlex.quote(str(folder))} && exec "$@"'
        return _unshared("--mount", "sh", "-c", mount, "sh")

    def own_pids(self):
        """A prefix under which a command has process ids of its own, and may choose the next."""
        return _unshared("--pid", "--fork", "--mount-proc", "sh", "-c", '"$@"; exit', "sh")

    def without_init(self):
        """A prefix that adopts orphans and never reaps them, as `sleep` does in a container."""
        adopt = "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(36, 1)"
        return [sys.executable, "-c", f"{adopt}; sys.exit(subprocess.call(sys.argv[1:]))"]

    def processes(self):
        """Those that this test started, directly or not, and that are alive."""
        found = []
        for process in psutil.process_iter(["environ", "cmdline"]):
            variables = process.info["environ"] or {}
            is_marked = variables.get("DSW_TEST_LAB") == str(self.path)
            # An nsys with no job has little more than a TMPDIR of its own.
            has_our_temp = variables.get("TMPDIR", "").startswith(f"{self.temp}/")
            if (is_marked or has_our_temp) and process.pid != os.getpid():
                found.append(process)
        return found

    def process(self, word, beside=""):
        def has_word(process):
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                return word in words and any(beside in other for other in words)

        return until(lambda: next(filter(has_word, self.processes()), None))

    def nsys_helper(self):
        return self.process("--start-agent")

    def until_no_process_is_left(self):
        def left():
            lines = (process.info["cmdline"] or [] for process in self.processes())
            return [line for line in lines if "serve" not in line]

        try:
            until(lambda: not left())
        except AssertionError:
            pytest.fail(f"still running: {left()}")

    def until_nothing_is_left(self):
        """nsys's table and its empty locks are shared by all its sessions, and stay. So does a
        4 kB stub, if a helper crashes unseen while the line is checked."""
        self.until_no_process_is_left()
        if any("nsys crashed" in run.stderr for run in self.runs):
            return  # that leaves a few small files, which bear no mark of their run
        files = [path for path in self.temp.rglob("*") if path.is_file()]
        stay = ("NSys-SessionManager", "NSys-agent-instance")
        left = [path for path in files if path.stat().st_size and not path.name.startswith(stay)]
        assert left == []


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Lab(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(lab.temp))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("DSW_TEST_LAB", str(tmp_path))
    yield lab
    for process in lab.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
    for run in lab.runs:
        run.process.wait()
        print(run.stderr)  # pytest shows it if the test failed
    for log in tmp_path.glob("*/run.log"):
        assert "Traceback" not in log.read_text()
