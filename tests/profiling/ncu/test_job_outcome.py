"""The job gets what it would get under plain ncu, and a run can always be made again."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.lab import Lab
from support.tools import DSW_AGENT, until

pytestmark = pytest.mark.needs("ncu")


@pytest.fixture
def agent(make_agent):
    return make_agent(pause="never").start()


@pytest.mark.parametrize("streams", [">/dev/full 2>&1", "<&- >&- 2>&-"])
def test_the_exit_code_and_the_report_survive_full_or_closed_streams(bench, agent, streams):
    line = f"{DSW_AGENT} profile -- ncu -o out sh -c 'exit 3' {streams}"
    assert subprocess.run(line, shell=True).returncode == 3
    assert bench.segments("launches", "ended_by") == [(5, "job_exit")]


def test_a_disk_that_is_full_at_the_start_or_that_the_job_fills(bench, agent, tmp_path):
    bench.script(launches=0)
    script = f"""
        run() {{ {DSW_AGENT} profile -- ncu -o disk/out "$@"; echo "exit $?"; }}
        head -c 2M /dev/zero > disk/filler; run true; rm disk/filler
        run sh -c 'head -c 2M /dev/zero > disk/filler; exit 3'
    """
    prefix = Lab(tmp_path).small_disk(tmp_path / "disk", "256k")
    done = subprocess.run([*prefix, "sh", "-c", script], capture_output=True, text=True)
    assert done.stdout == "exit 125\nexit 3\n"
    assert "cannot write to the folder" in done.stderr and bench.resets == []


def test_the_job_gains_no_locale_and_no_open_file(bench, agent):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("LC_")}
    job = "sh -c 'echo ${LC_CTYPE-unset}; ls /proc/$$/fd'"
    result = bench.profile(f"-- ncu --quiet -o out {job}", env=plain | {"LANG": "C"})
    assert result.stdout.split() == ["unset", "0", "1", "2"]


def test_a_quote_or_a_newline_in_the_output_path(bench, agent):
    assert bench.profile("-- ncu -o 'a\"b\nc' true").returncode == 0
    assert bench.recorded(Path('a"b\nc.run')) == [1, 2, 3, 4, 5]
    assert Path('a"b\nc.ncu-rep').is_file()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_one_signal_reaches_the_job_once(bench, agent, send):
    # A second SIGTERM would be seen, since the job takes each one at once, and then waits.
    Path("job.py").write_text(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [15])\n"
        "print('ready', flush=True)\n"
        "signal.sigwait([15])\n"
        "print('twice' if signal.sigtimedwait([15], 1) else 'once')\n"
    )
    job = sys.executable, "-IS", "job.py"
    run = agent.spawn("profile", "--", "ncu", "--quiet", "-o", "out", *job, start_new_session=True)
    assert run.stdout.readline() == "ready\n"
    send(run.pid, signal.SIGTERM)
    assert run.communicate()[0] == "once\n"
    assert bench.segments("ended_by") == [("signal",)]


def test_the_folder_is_kept_while_ncu_lives_and_can_be_replaced_once_all_is_dead(bench, make_agent):
    agent = make_agent(pause="never", margin=20, evict_after=60).start()
    bench.script({"stall_after": 2, "on_signal": "ignore"}, {})
    run = bench.stalled(agent, "-- ncu -o out true", start_new_session=True)
    guard = bench.guard(run)
    run.kill()
    assert "live run" in bench.profile("-- ncu -f -o out true").stderr
    guard.kill()
    os.killpg(run.pid, signal.SIGKILL)
    until(lambda: not agent.status()["holders"])
    assert bench.manifest["state"] == "running"
    assert bench.profile("-- ncu -o out true").returncode == 0
    assert bench.recorded() == [1, 2, 3, 4, 5] and Path("out.run.old1/segment-001.ncu-rep").exists()


def test_ctrl_c_in_the_queue_leaves_no_folder(bench, agent):
    agent.hold()
    run = agent.spawn("profile", "--", "ncu", "-o", "out", "true")
    until(lambda: agent.status()["queue"])
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130 and not bench.folder.exists()
