"""The tutorial's commands, as they stand on the page."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from profiling.ncu.conftest import bench, in_tmp_path, samples  # noqa: F401
from support import nsight
from support.lab import lab  # noqa: F401
from support.tools import DSW_AGENT, ROOT, until

pytestmark = [pytest.mark.long, pytest.mark.needs("nsys", "ncu"), pytest.mark.usefixtures("reader")]

PAGE = ROOT / "docs/tutorial.md"


def blocks(heading, language="sh"):
    section = re.split(r"\n##+ ", PAGE.read_text().partition(f"# {heading}")[2])[0]
    found = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    assert found, heading
    return found


def run(script):
    done = subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL, capture_output=True)
    output = done.stdout.decode()
    print(script, output, done.stderr.decode(), sep="\n")  # shown if the test fails
    assert done.returncode == 0
    return output


def follow(heading):
    return "".join(map(run, blocks(heading)))


def recipe(heading):
    """Without CPU data, since on a busy machine nsys can crash as it begins to collect that."""
    quiet = "nsys profile --sample=none --cpuctxsw=none"
    return [block.replace("nsys profile", quiet) for block in blocks(heading)]


def is_shown(heading, output):
    """Whether the page's output is in the real one, apart from the numbers."""

    def words(text):
        return " ".join(re.sub(r"[-+]?[\d.,]+(%| [mun]?s\b)?", " ", text).split())

    paragraphs = blocks(heading, "text")[0].split("\n\n")
    # Ranges of about equal time can change places, so each table is compared by its head.
    return all(words("\n".join(part.splitlines()[:2])) in words(output) for part in paragraphs)


def stand_in(name, script):
    (path := Path("programs", name)).write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def segments(folder):
    path = Path(folder, "manifest.json")
    return json.loads(path.read_text())["segments"] if path.exists() else []


@pytest.fixture
def reader(lab, make_agent, monkeypatch):  # noqa: F811
    """A folder with the page's job, a daemon, and an nsys whose counters AMPerf holds."""
    agent = make_agent(max_pause=600, margin=10, evict_after=60, cooldown=0.2).start()
    shutil.copy(PAGE.parent / re.search(r"\[`train.py`\]\((.*?)\)", PAGE.read_text())[1], ".")
    lab.with_gpus(agent)
    (lab.path / "programs").mkdir()
    for folder in (Path(DSW_AGENT).parent, Path(lab.nsys).parent, lab.path / "programs"):
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    yield agent
    assert agent.amperf.breaches == []


def test_the_four_steps_find_the_slowdown_and_confirm_its_fix(samples, bench):  # noqa: F811
    follow("1. Record")
    findings = follow("2. Read the findings")
    assert is_shown("2. Read the findings", findings)

    bench.script({"sample": str(samples["addConstDouble"])}, launches=30)
    assert "addConstDouble" in follow("3. Look inside a kernel")
    assert Path("gemm.ncu-rep").exists()

    assert is_shown("4. Fix it", follow("4. Fix it"))


def test_the_vllm_recipe_pauses_once_for_the_benchmark(reader, monkeypatch):
    server = shlex.join(nsight.job("touch=ready", "until=never"))
    stand_in("vllm", f'[ "$1" = serve ] && exec {server}\nsleep 0.5')
    monkeypatch.setenv("MODEL", "model")
    start, record = recipe("vLLM")
    run(start)
    until(Path("ready").exists)
    assert Path("server.run/run.log").exists() and reader.amperf.pauses == []
    assert "from one `step` to the next" in run(record)
    assert len(reader.settled()) == 1


def test_the_torchrun_recipe_records_all_ranks():
    stand_in("torchrun", 'shift 3; RANK=0 python "$@" & RANK=1 python "$@"; wait')
    run(recipe("torchrun")[0])
    report = json.loads(run("dsw-agent report ddp --json"))
    assert len(report["steps"]["processes"]) == 2


def test_the_slurm_recipe_keeps_its_segment_when_the_signal_comes(monkeypatch):
    stand_in("python", f"exec {shlex.join(nsight.job('steady=0.2', 'touch=ready', 'until=never'))}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with subprocess.Popen(["bash", "-c", recipe("Slurm")[0]], stdin=subprocess.DEVNULL) as script:
        until(lambda: Path("ready").exists() or script.poll() is not None)
        script.terminate()
    assert script.returncode == 128 + signal.SIGTERM
    assert [segment["status"] for segment in segments("job-7.run")] == ["ok"]
