"""Faults of nsys itself: crashes, hangs and lost reports."""

import shlex
from pathlib import Path

import psutil
import pytest

from support.nsight import CURRENT, job, nsight
from support.tools import cli, until

pytestmark = [pytest.mark.needs("nsys"), pytest.mark.long]

CRASHED = "Connection to Agent lost. This is most likely a bug. Internal reason: End of file"


def crash(lab, command, times, words=CRASHED):
    """The first calls of `command` fail as they do when nsys's background process has crashed."""
    lab.spoil_nsys(
        f'if [ "$1" = {command} -a "$2" != --help ]; then echo >> calls\n'
        f"  [ $(wc -l < calls) -le {times} ] && echo {words} && exit 1\n"
        "fi"
    )


@pytest.mark.parametrize("command", ["profile", "start", "launch"])
def test_a_crash_before_the_job_began_costs_neither_the_job_nor_a_pause(lab, agent, command):
    crash(lab, command, times=2)
    Path("input").write_text("once\n")
    with Path("input").open() as stdin:
        job = ["sh", "-c", 'cat; touch end; exec "$@"', "sh", *lab.job("steady")]
        run = lab.profile(job=job, stdin=stdin)

    assert run.wait() == 7
    assert run.stdout == "once\nbye\n"
    (segment,) = run.segments()
    assert "first" in run.names(segment)
    assert len(agent.settled()) == 1
    lab.until_nothing_is_left()


@pytest.mark.parametrize("command", ["profile", "start"])
def test_a_helper_that_nsys_has_lost_is_ended_and_the_job_is_recorded(lab, each_nsys, command):
    """On a busy machine nsys can fail to find its own new session, whose helper then stays."""
    lab.spoil_nsys(
        f'if [ "$1" = {command} -a "$2" != --help -a ! -e lost ]; then touch lost\n'
        "  session=--session-new=unnamed\n"
        "  for word; do case $word in --session-new=*) session=$word; esac; done\n"
        '  "$0" start "$session" --sample=none --cpuctxsw=none\n'
        "  echo Failed to find session: ${session#*=}.; exit 1\n"
        "fi"
    )
    run = lab.profile("--trace-only")
    run.until_recording()
    assert run.finish() == 7
    assert "first" in run.names(*run.segments("ok"))
    lab.until_no_process_is_left()


@pytest.mark.parametrize("command", ["profile", "launch"])
def test_no_process_of_a_try_that_crashed_stays(lab, command):
    """As nsys's launcher does, when the helper dies just as the job is started."""
    lab.spoil_nsys(
        f'if [ "$1" = {command} -a "$2" != --help -a ! -e crashed ]; then touch crashed\n'
        f"  setsid -f sleep 600; echo {CRASHED}; exit 1\n"
        "fi"
    )
    assert lab.profile("--trace-only", job=job("range=x")).wait() == 0
    assert Path("crashed").exists()
    lab.until_nothing_is_left()


def test_a_helper_that_was_killed_leaves_no_file(lab):
    run = lab.profile("--trace-only")
    run.until_recording()
    helper = lab.nsys_helper()
    (stub,) = lab.temp.rglob(f"NSys-agent-instance-{helper.pid}-*")
    helper.kill()
    run.until_said("the job continues")
    assert run.finish() == 7
    lab.until_nothing_is_left()
    assert not stub.exists()


def test_a_crashed_agent_that_nobody_reaps_does_not_block_the_next_try(lab, each_nsys):
    """As in a container whose first process is no init."""
    lab.spoil_nsys(
        'if [ "$1" = launch -a "$2" != --help -a ! -e killed ]; then touch waiting\n'
        "  until [ -e killed ]; do sleep 0.1; done\n"
        f"  echo {CRASHED}; exit 1\n"
        "fi"
    )
    run = lab.profile("--trace-only", prefix=lab.without_init())
    until(Path("waiting").exists)
    (crashed := lab.nsys_helper()).kill()
    Path("killed").touch()

    run.until_recording()
    assert crashed.status() == psutil.STATUS_ZOMBIE
    run.finish()
    assert run.manifest["exit_code"] == 7
    assert "first" in run.names(*run.segments("ok"))


@pytest.mark.parametrize("words", ["Connection reset by peer", "Throw in function sem_open"])
def test_a_job_that_starts_unrecorded_outlasts_a_crash_too(lab, words):
    crash(lab, "launch", times=1, words=words)
    run = lab.profile("--trace-only --on-demand")
    run.job()
    assert run.finish() == 7


def test_a_run_whose_slot_ends_during_the_crashes_queues_again(lab, make_agent):
    agent = make_agent(max_pause=6, margin=4, evict_after=60).start()
    crash(lab, "start", times=8)
    run = lab.profile()
    run.until_segments(1)
    assert run.finish() == 7
    assert len(agent.settled()) > 1


@pytest.mark.parametrize("command", ["profile", "launch"])
def test_an_nsys_that_always_crashes_is_given_up(lab, command):
    crash(lab, command, times=100)
    run = lab.profile("--trace-only")
    assert run.wait() == 125
    assert "Connection to Agent lost" in run.stderr
    assert "refuses this line" not in run.stderr
    assert not Path("pid").exists()
    lab.until_nothing_is_left()


def test_a_launch_that_was_given_up_never_starts_the_job(lab):
    """Not even one that has shed the mark by which the others are ended."""
    late = (
        'touch escaped; for _ in $(seq 1500); do [ -e starts ] || sleep 0.1; done; "$@"; touch end'
    )
    lab.spoil_nsys(
        'if [ "$1" = launch -a "$2" != --help -a ! -e late ]; then touch late\n'
        '  while [ "${1##*/}" != bash ]; do shift; done\n'
        f'  env -i PATH="$PATH" setsid -f sh -c {shlex.quote(late)} sh "$@"\n'
        "  until [ -e escaped ]; do sleep 0.1; done\n"
        f"  echo {CRASHED}; exit 1\n"
        "fi"
    )
    job = ["sh", "-c", 'echo >> starts; exec "$@"', "sh", *lab.job("steady")]
    run = lab.profile("--trace-only", job=job)
    assert run.wait() == 7
    assert Path("starts").read_text() == "\n"


def test_a_report_that_is_never_finished_is_given_up_and_the_job_continues(lab, monkeypatch):
    """A frozen job makes nsys wait half a minute for its data. Patience is cut to less."""
    Path("sitecustomize.py").write_text(
        "from dsw_agent.profiling.recording import loop; loop._WRITE_PATIENCE_SECONDS = 1"
    )
    monkeypatch.setenv("PYTHONPATH", str(lab.path))
    run = lab.profile("--trace-only --on-demand")
    job = run.job()
    result = cli("capture", "--", "sh", "-c", f"kill -STOP {job.pid}")
    job.resume()

    assert result.returncode == 1 and "did not finish a report" in result.stderr
    run.until_said("the job continues")
    assert run.finish() == 7
    assert [segment["status"] for segment in run.segments()] == ["failed"]
    lab.until_nothing_is_left()


def test_a_segment_ends_before_process_ids_come_round(lab):
    skip = "cd /proc/sys/kernel; echo $(($(cat pid_max) * 3 / 4)) > ns_last_pid"
    script = f'(until [ -e go ]; do sleep 0.1; done; {skip}) & exec "$@"'
    job = ["sh", "-c", script, "sh", *lab.job("steady")]
    run = lab.profile("--trace-only", job=job, prefix=lab.own_pids())
    run.until_recording()
    Path("go").touch()

    run.until_segments(1)
    run.until_segments(1, "recording")
    assert run.finish() == 7
    assert [segment["ended_by"] for segment in run.segments()] == ["pid_reuse", "job_exit"]


def test_a_report_lost_to_a_reused_id_gets_its_cause_and_remedy(lab):
    said = "Multiple different definitions of the same VmTidToPidInfo"
    real = shlex.quote(lab.nsys)
    lab.spoil_nsys(f'[ "$1" = stop ] && {real} "$@" && rm out.run/*.nsys-rep && exec echo {said}')
    run = lab.profile("--trace-only --segment 1s --max-segments 1")
    assert "raise kernel.pid_max" in run.until_segments(1, "failed")[0]["problem"]
    assert run.finish() == 7


@pytest.mark.parametrize("version", ["2024.1.1", CURRENT])
def test_a_report_that_the_importer_fails_on_once_is_made_again(lab, version):
    lab.nsys = nsight(version).nsys
    lab.spoil_importer('[ -e failed ] || { touch failed; fail "$@"; }')
    lab.spoil_nsys("")  # the importer is found behind a script too
    run = lab.profile("--trace-only", job=job("range=x"))
    assert run.wait() == 0
    assert Path("failed").exists()
    assert [run.names(segment) for segment in run.segments("ok")] == [{"x"}]
    assert Path("out.nsys-rep").exists() and not list(run.folder.glob("*.qdstrm"))
    assert (run.folder / "segment-001.nsys-rep").stat().st_mode & 0o777 == 0o600


def test_a_report_that_cannot_be_made_keeps_its_data_and_gives_the_reason_in_words(lab):
    dump = (
        "Import Failed with unexpected exception: main.cpp(34): Throw in function Importer\n"
        + 'Items {\n  Type: OriginalFile\n  Value: "AnalysisStatus.cpp"\n}\n' * 20
        + 'Items {\n  Type: ErrorText\n  Value: "Wrong event order."\n}\n'
    )
    Path("dump").write_text(dump)
    lab.spoil_importer('(fail "$@"); code=$?; cat dump >&2; exit $code')
    run = lab.profile("--trace-only", job=job("range=x"))
    assert run.wait() == 0
    raw = run.folder / "segment-001.qdstrm"
    assert run.segments("failed")[0]["problem"] == (
        "nsys wrote no report, and said: Importer error status: Importation failed. "
        f"File is corrupted. Wrong event order; its raw data is in {raw}"
    )
    assert raw.stat().st_size > 0


def test_a_job_that_crashes_as_nsys_stops_marks_its_segment_and_nsys_is_named(lab):
    lab.spoil_nsys('[ "$1" = stop ] && kill -ABRT $(cat pid)')
    run = lab.profile("--trace-only", job=job("pid=pid", "until=end"))
    run.until_recording()
    cli("stop")

    assert run.wait() == 134
    assert "SIGABRT just after `nsys stop`" in run.segments("failed")[0]["problem"]
    assert "save checkpoints" in run.stderr.splitlines()[-1]


def test_a_job_that_crashes_by_itself_is_not_blamed_on_nsys(lab):
    run = lab.profile("--trace-only", job=job("steady=0.2", "kill=6"))
    assert run.wait() == 134
    assert "likely cause" not in run.stderr


def test_unknown_words_from_nsys_refuse_no_line_and_a_future_version_is_tried(lab):
    lab.spoil_nsys(
        '[ "$1" = --version ] && exec echo NVIDIA Nsight Systems version 2031.4.1.0\n'
        'case "$*" in profile*/dev/null/*) echo 没有这个程序; exit 1;; esac'
    )
    run = lab.profile("--trace-only", job=job("range=x"))
    assert run.wait() == 0
    assert (run.manifest["profiler_version"], len(run.segments("ok"))) == ("2031.4.1.0", 1)


def test_an_nsys_before_2023_gets_one_clear_message(lab):
    lab.spoil_nsys('[ "$1" = --version ] && exec echo NVIDIA Nsight Systems version 2022.4.2.1')
    run = lab.profile("--trace-only")
    assert run.wait() == 125
    assert "is nsys 2022.4.2.1, and `profile` needs 2023.1 or later" in run.stderr
