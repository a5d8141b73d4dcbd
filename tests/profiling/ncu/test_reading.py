"""Real reports, read by the real ncu."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dsw_agent.errors import AgentError
from dsw_agent.profiling import command
from dsw_agent.profiling.ncu.binary import Contents, Ncu
from support.tools import cli, missing_tool

pytestmark = [pytest.mark.needs("ncu"), pytest.mark.usefixtures("in_tmp_path")]


def read(report):
    return Ncu(command.find(["ncu"], os.environ)).read(report)


def test_launches_and_processes_are_counted_whatever_the_users_config_filters(samples):
    installed = samples["sobelFloat"].parents[3]
    if not (merge := shutil.which("ReportMergeTool", path=installed / "extras/ReportUtils")):
        missing_tool("this ncu has no ReportMergeTool")
    Path("parts").mkdir()
    for index, name in enumerate(["sobelFloat", "sobelDouble", "addConstDouble"]):
        shutil.copy(samples[name], f"parts/{index}.ncu-rep")
    subprocess.run([merge, "-i", "parts", "-o", "merged.ncu-rep", "-r", "concat"], check=True)
    Path("config.ncu-cfg").write_text("[Import]\n-c = 1\n")
    assert read(samples["sobelFloat"]) == Contents(launches=1, processes=1)
    assert read(Path("merged.ncu-rep")) == Contents(launches=3, processes=3)


@pytest.mark.parametrize("size", [0, 200_000])
def test_a_cut_report_is_refused_in_ncus_words(samples, size):
    (cut := Path("cut.ncu-rep")).write_bytes(samples["sobelFloat"].read_bytes()[:size])
    with pytest.raises(AgentError, match="Failed to load report file"):
        read(cut)


@pytest.mark.long
def test_a_relaunch_advances_by_real_reports_and_report_reads_them(samples, bench, brief_windows):
    single, double = ({"sample": str(samples[name])} for name in ("sobelFloat", "sobelDouble"))
    # The first ncu logs two launches, and its report holds one.
    bench.script(single | {"stall_after": 2}, double, launches=3)
    result = bench.profile("--relaunch -- ncu -s 1 -o out true")
    assert result.returncode == 0, result.stderr
    assert bench.segments("launch_skip", "launches") == [(1, 1), (2, 1)]
    report = json.loads(bench.follow(f"{result.stderr.splitlines()[-1]} --json").stdout)
    counts = {kernel["name"].partition("(")[0]: kernel["count"] for kernel in report["kernels"]}
    assert counts == {"void Sobel<float>": 1, "void Sobel<double>": 1}
    assert report["warnings"] == []


def test_the_real_ncu_takes_the_call_and_a_job_with_no_kernel_leaves_a_failed_segment(agent):
    result = cli("profile", "--relaunch", "--", "ncu", "-s", "1", "-c", "2", "-o", "9%%", "true")
    assert "segment 1 is empty: ncu profiled no launch" in result.stderr
    assert result.stdout == Path("9%.run/segment-001.log").read_text() != ""
