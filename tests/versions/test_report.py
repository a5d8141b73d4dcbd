"""What `report` takes from the reports of each nsys, beside their events."""

import json
import os
import socket
import subprocess
import sys

from support.nsight import NO_CPU_DATA, job
from support.tools import cli


def record(folder, name, command):
    environment = os.environ | {"RANK": "3", "TOKEN": "secret", "TMPDIR": str(folder)}
    for words in (
        ["profile", "--trace=nvtx", *NO_CPU_DATA, f"--output={name}", *command],
        ["export", "--type=sqlite", f"{name}.nsys-rep"],
    ):
        subprocess.run(
            ["nsys", *words], cwd=folder, env=environment, check=True, capture_output=True
        )


def test_an_export_shows_its_report_its_host_and_its_rank(tmp_path):
    for name in ("a", "b"):
        record(tmp_path, name, job("steady=0.2"))
    without_nsys = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    done = cli("report", "--json", "a.nsys-rep", cwd=tmp_path, env=without_nsys)
    (process,) = json.loads(done.stdout)["steps"]["processes"]
    assert (process["host"], process["rank"]) == (socket.gethostname(), 3)
    assert "secret" not in done.stdout
    assert "two different runs" in cli("report", "a.nsys-rep", "b.nsys-rep", cwd=tmp_path).stderr

    (tmp_path / "b.sqlite").replace(tmp_path / "a.sqlite")
    done = cli("report", "a.nsys-rep", cwd=tmp_path, env=without_nsys)
    assert done.returncode == 2 and "nothing shows that a.sqlite is its export" in done.stderr


def test_a_job_with_the_nvtx_package_has_its_ranges_or_is_told_why_not(tmp_path):
    record(tmp_path, "a", [sys.executable, "-c", "import nvtx\nwith nvtx.annotate('work'): pass"])
    report = json.loads(cli("report", "--json", "a.nsys-rep", cwd=tmp_path).stdout)
    assert report["ranges"] or report["no_ranges"].startswith("The job uses NVTX")
