"""A working folder, with the stand-in ncu first on PATH behind a launcher like NVIDIA's."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.tools import DSW_AGENT, cli, missing_tool


class Bench:
    def __init__(self, path, real):
        self.folder, self._home, self._real = path / "out.run", path / "bin", real
        program = self._home / "target/ncu"
        program.parent.mkdir(parents=True)
        source = Path(__file__).with_name("stand_in.py").read_text()
        program.write_text(f"#!{sys.executable} -IS\n{source}")
        # As NVIDIA's, it starts the program with no `exec`.
        (self._home / "ncu").write_text(f'#!/bin/sh\n{program} "$@"\nexit $?\n')
        for executable in (program, self._home / "ncu"):
            executable.chmod(0o755)
        for name in ("starts", "resets"):
            (self._home / name).touch()
        self.script()

    def script(self, *starts, launches=5, **more):
        script = {"real": self._real, "dsw_agent": DSW_AGENT, "launches": launches}
        (self._home / "script.json").write_text(
            json.dumps(script | more | {"starts": starts or [{}]})
        )

    def profile(self, line, **options):
        return cli("profile", *shlex.split(line), **options)

    def follow(self, advice, **options):
        """Run the first line that a message suggests, as a user would: in a shell."""
        line = next(line for line in advice.splitlines() if line.startswith("  "))
        path = {"PATH": f"{Path(DSW_AGENT).parent}{os.pathsep}{os.environ['PATH']}"}
        streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(line, shell=True, env=os.environ | path, **streams | options)

    def stalled(self, agent, line, **options):
        """A run in the background, whose ncu has come to its stall."""
        run = agent.spawn("profile", *shlex.split(line), **options)
        assert "==PROF== Stalled\n" in iter(run.stdout.readline, ""), run.stderr.read()
        return run

    def guard(self, run):
        children = psutil.Process(run.pid).children()
        return next(child for child in children if os.getsid(child.pid) == child.pid)

    @property
    def starts(self):
        return _json_lines(self._home / "starts")

    @property
    def resets(self):
        return _json_lines(self._home / "resets")

    @property
    def manifest(self):
        return json.loads((self.folder / "manifest.json").read_text())

    def segments(self, *fields):
        return [tuple(segment[field] for field in fields) for segment in self.manifest["segments"]]

    def recorded(self, folder=None):
        """The numbers of the launches in the good reports, in order."""
        folder = folder or self.folder
        segments = json.loads((folder / "manifest.json").read_text())["segments"]
        reports = [folder / each["report"] for each in segments if each["status"] == "ok"]
        return [entry["launch"] for report in reports for entry in _json_lines(report)]

    def close(self):
        for start in self.starts:
            with contextlib.suppress(psutil.Error):
                if str(self._home) in " ".join((process := psutil.Process(start["pid"])).cmdline()):
                    process.kill()


def _json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # ncu reads its config and keeps its sections there


@pytest.fixture
def samples():
    """The reports that are installed with the real ncu, by name. Ask for it before `bench`."""
    installed = Path(shutil.which("ncu")).resolve().parent
    found = {path.stem: path for path in installed.glob("extras/samples/*/*.ncu-rep")}
    return found or missing_tool("this ncu has no sample reports")


@pytest.fixture
def bench(tmp_path, monkeypatch, in_tmp_path):
    with contextlib.closing(Bench(tmp_path, shutil.which("ncu"))) as bench:
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        yield bench


@pytest.fixture
def brief_windows(make_agent):
    """For runs that must meet their deadline, which comes after 5 s."""
    return make_agent(max_pause=7, margin=2, cooldown=0.2).start()
