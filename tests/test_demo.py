import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from dsw_agent.demo import train
from support.tools import DSW_AGENT, cli


def leftovers(tag):
    """The processes that inherited the tag, and so came from this test's demo."""
    processes = psutil.process_iter(["environ", "cmdline"])
    return [p.info["cmdline"] for p in processes if (p.info["environ"] or {}).get("TAG") == tag]


def folder_of(output):
    return re.search(r"listening at (\S+)/agent.sock", output)[1]


def demo_output(tmp_path, **variables):
    result = cli("demo", env=os.environ | variables | {"TAG": str(tmp_path)}, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    output = result.stdout
    assert "AMPerf is SIMULATED" in output
    assert all(f"{team} sleep: " in output for team in ("kernels", "serving", "vision"))
    assert re.search(r'gap_seconds_total\{cause="agent"\} [1-9]', output)
    line = int(re.search(r"Findings\n.*`train.py:(\d+) ", output)[1])
    assert "not in self.seen" in Path(train.__file__).read_text().splitlines()[line - 1]
    assert leftovers(str(tmp_path)) == [] and not os.path.exists(folder_of(output))
    return " ".join(output.split())


@pytest.mark.needs("nsys")
@pytest.mark.long
def test_the_demo_finds_a_slowdown_and_confirms_its_fix(tmp_path):
    output = demo_output(tmp_path)
    assert "wrote segment-002.nsys-rep" in output
    assert re.search("The job is getting slower: .* In it, `data` grew", output)
    assert "The mean step is faster" in output
    assert "Left out" not in output


def test_without_nsys_the_demo_still_finds_the_mistake_and_shows_its_fix(tmp_path):
    (tmp_path / "sleep").symlink_to("/bin/sleep")
    output = demo_output(tmp_path, PATH=str(tmp_path))
    before, after = map(int, re.findall(r"train.py: (\d+) steps", output))
    assert after > before
    assert re.search("Left out .* put nsys on PATH", output)
    assert "--trace=nvtx" not in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path, number):
    environment, output = os.environ | {"TAG": str(tmp_path)}, ""
    with subprocess.Popen(
        [DSW_AGENT, "demo"], stdout=subprocess.PIPE, text=True, env=environment
    ) as demo:
        while "$ dsw-agent status" not in output and (line := demo.stdout.readline()):
            output += line
        assert leftovers(str(tmp_path))
        demo.send_signal(number)
        assert demo.wait(60) == 128 + number
    assert leftovers(str(tmp_path)) == [] and not os.path.exists(folder_of(output))
