"""`dsw-agent kernel` and `%%dsw_profile`, in a real ipykernel driven as Jupyter drives it."""

import json
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager

from support.nsight import NO_CPU_DATA
from support.tools import cli, gone, until

pytestmark = [pytest.mark.needs("nsys"), pytest.mark.long]


class Notebook:
    def __init__(self):
        self.manager = KernelManager(kernel_name="dsw-agent")
        self.manager.start_kernel()
        self.connect()

    def connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, cell):
        """The reply's status, and all that the cell showed."""
        shown = []

        def collect(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = self.client.execute_interactive(cell, timeout=120, output_hook=collect)
        return reply["content"].get("ename", "ok"), "".join(shown)

    def pid(self):
        return int(self.run("import os; os.getpid()")[1])

    def restart(self, now):
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self.connect()


@pytest.fixture
def notebook(lab, agent, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(lab.path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(lab.path / "ipython"))
    line = ["nsys", "profile", "-t", "nvtx", *NO_CPU_DATA]
    assert cli("kernel", "--", *line).returncode == 0
    notebook = Notebook()
    yield notebook
    notebook.client.stop_channels()
    if notebook.manager.has_kernel:
        notebook.manager.shutdown_kernel(now=True)


def segments():
    manifests = Path().glob("notebook-*/manifest.json")
    return [segment for path in manifests for segment in json.loads(path.read_text())["segments"]]


def test_the_magic_records_just_its_cell_and_shows_the_report(notebook, agent):
    notebook.run("import nvtx\nwith nvtx.annotate('before'): x = 20")
    status, shown = notebook.run("%%dsw_profile\nwith nvtx.annotate('cell'): x += 1\nx * 2")

    report, value = shown.removeprefix("Report: ").splitlines()
    assert (status, value) == ("ok", "42")
    found = json.loads(cli("report", report, "--json").stdout)["nvtx"]
    assert [row["name"].lstrip(":") for row in found] == ["cell"]

    assert notebook.run("%%dsw_profile\nnot python !")[0] == "SyntaxError"
    assert "'soon' is not a duration" in notebook.run("%%dsw_profile --wait soon\nx")[1]
    assert len(agent.settled()) == 1
    assert notebook.run("%%dsw_profile\n1 / 0")[0] == "ZeroDivisionError"
    agent.settled()


def test_the_magic_shows_the_findings_under_the_cell(notebook):
    cell = """%%dsw_profile --linger 1s
import nvtx, time
for step in range(40):
    with nvtx.annotate("step"), nvtx.annotate("load"):
        time.sleep(0.002 + step * 0.002)
"""
    status, shown = notebook.run(cell)
    report, *findings = shown.removeprefix("Report: ").splitlines()
    expected = json.loads(cli("report", report, "--json").stdout)["findings"]
    assert status == "ok" and expected
    assert findings == [f"- {finding['message']}" for finding in expected]


def test_an_interrupt_ends_the_cell_and_its_slot_and_not_the_kernel(notebook, agent):
    pid = notebook.pid()
    notebook.client.execute(
        "%%dsw_profile\nimport nvtx, time\nnvtx.mark('m'); open('begun', 'w')\ntime.sleep(600)"
    )
    until(Path("begun").exists)
    notebook.manager.interrupt_kernel()
    assert notebook.client.get_shell_msg(timeout=120)["content"]["ename"] == "KeyboardInterrupt"
    agent.settled()
    until(lambda: segments()[0]["status"] == "ok")

    agent.hold()
    notebook.client.execute("%%dsw_profile\nopen('ran', 'w')")
    until(lambda: agent.status()["queue"])
    notebook.manager.interrupt_kernel()
    until(lambda: not agent.status()["queue"])
    assert notebook.client.get_shell_msg(timeout=120)["content"]["ename"] == "KeyboardInterrupt"
    assert notebook.pid() == pid
    assert not Path("ran").exists()


@pytest.mark.parametrize("now", [False, True], ids=["asked", "killed"])
def test_a_restart_ends_the_old_kernel_and_its_slot(notebook, agent, lab, now):
    old = psutil.Process(notebook.pid())
    notebook.client.execute("%%dsw_profile\nimport time; open('begun', 'w'); time.sleep(600)")
    until(Path("begun").exists)
    notebook.restart(now)

    until(lambda: gone(old))
    agent.settled()
    assert "Report: " in notebook.run("%%dsw_profile\nimport nvtx; nvtx.mark('again')")[1]


def test_a_kernel_that_recorded_nothing_leaves_nothing(notebook, lab):
    assert notebook.manager.kernel_spec.metadata["debugger"] is True
    notebook.manager.shutdown_kernel()
    lab.until_nothing_is_left()
    assert list(Path().glob("notebook-*")) == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--", "nsys", "profile", "python"], "the kernel is the job"),
        (["--", "nsys", "profile", "-t", "bogus"], "Illegal --trace"),
        (["--name", "../x"], "is not a name"),
    ],
)
def test_a_line_that_would_fail_in_jupyter_is_refused_now(lab, monkeypatch, words, complaint):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(lab.path / "jupyter"))
    result = cli("kernel", *words)
    assert result.returncode == 2
    assert complaint in result.stderr
    assert not (lab.path / "jupyter").exists()
