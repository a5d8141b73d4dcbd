"""GPU metrics from an nsys that has no job, as `attach` takes them."""

import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dsw_agent.profiling import manifest
from dsw_agent.profiling.nsys.inspection import strip
from report.reporting import recording
from support.nsight import nsight
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")

_OWNER = """
import os, sys
from pathlib import Path
from dsw_agent.profiling.nsys.binary import Nsys
from dsw_agent.profiling.nsys.metrics import metrics_loop
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.recording.schedule import Schedule
from dsw_agent.profiling.run_folder import Names, RunFolder, new_manifest
from dsw_agent.protocol import Request

nsys = Nsys.find(sys.argv[1], os.environ)
folder = RunFolder.take(Names(Path('a "run"').absolute()), new_manifest("nsys", None, [], "", []))
schedule = Schedule(segment=float(sys.argv[2]), max_segments=1)
flags, request = [f"--{nsys.gpu_metrics_flag}=all"], Request(yields=True)
metrics_loop(nsys, flags, schedule, request, folder, Messenger(), stripped=True).run()
"""
FOLDER = Path('a "run"')


def start(lab, seconds):
    words = [sys.executable, "-c", _OWNER, lab.nsys, str(seconds)]
    owner = subprocess.Popen(words, env=os.environ | {"TOKEN": "hunter2"})
    until(lambda: (FOLDER / "manifest.json").exists() and manifest.load(FOLDER).segments)
    return owner


@pytest.mark.parametrize("version", [pytest.param("2023.1.1", marks=pytest.mark.long), "2026.1.0"])
def test_a_stripped_segment_holds_the_metrics_and_nobodys_environment(lab, agent, version):
    lab.nsys = str(nsight(version).nsys)
    lab.with_gpus(agent)
    assert start(lab, 0.5).wait(60) == 0

    (segment,) = manifest.load(FOLDER).segments
    assert (segment.status, segment.report) == ("ok", "segment-001.sqlite")
    assert segment.metrics_only and segment.seconds >= 0.5
    assert not any(b"hunter2" in path.read_bytes() for path in FOLDER.iterdir())
    assert {path.stat().st_mode & 0o777 for path in FOLDER.iterdir()} == {0o600}
    assert json.loads(cli("report", "--json", FOLDER).stdout)["segments"][0]["problem"] is None
    lab.until_nothing_is_left()


@pytest.mark.long
def test_a_failed_import_and_a_process_that_lingers_cost_nothing(lab, agent):
    """nsys's launcher can outlive it, and then writes into the TMPDIR that was just removed."""
    lab.spoil_importer('[ -e failed ] || { touch failed; fail "$@"; }')
    lingers = 'while :; do mkdir -p "$TMPDIR"; echo 1 > "$TMPDIR/status"; sleep 0.05; done'
    lab.spoil_nsys(f'case "$*" in *--trace=none*) setsid -f sh -c {shlex.quote(lingers)}; esac')
    lab.with_gpus(agent)
    assert start(lab, 0.5).wait(60) == 0

    assert Path("failed").exists()
    assert [segment.status for segment in manifest.load(FOLDER).segments] == ["ok"]
    lab.until_nothing_is_left()


@pytest.mark.long
def test_stripping_real_metrics_keeps_all_that_report_reads(tmp_path):
    source = next(recording("h100-steps-graph").glob("*.sqlite"))
    (tmp_path / "raw").mkdir()
    whole = Path(shutil.copyfile(source, tmp_path / "raw/whole.sqlite"))
    with contextlib.closing(sqlite3.connect(whole)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for (name,) in names:
            if name.startswith(("CUPTI", "NVTX")):  # as if there had been no job
                database.execute(f"DROP TABLE {name}")
    folder = SimpleNamespace(spare_bytes=lambda: math.inf)
    kept = strip(None, whole, tmp_path / "kept.sqlite", folder)

    before, after = (json.loads(cli("report", "--json", each).stdout) for each in (whole, kept))
    assert after["steps"]["mean_ns"] == before["steps"]["mean_ns"]
    assert after["gpus"] == [gpu | {"host": None} for gpu in before["gpus"]]
    assert kept.stat().st_size < whole.stat().st_size / 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_it_ends_by_itself_when_its_owner_is_killed_or_frozen(lab, make_agent, number):
    lab.with_gpus(make_agent(max_pause=600 if number == signal.SIGKILL else 8, margin=4).start())
    owner = start(lab, 600)
    owner.send_signal(number)
    if number == signal.SIGSTOP:
        until(lambda: list(lab.temp.glob("*/segment-001.nsys-rep")))
    owner.kill()
    owner.wait()
    lab.until_no_process_is_left()
    assert not [*FOLDER.glob("segment-*"), *lab.temp.glob("dsw-agent-*")]
