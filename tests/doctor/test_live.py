"""`doctor --live`, with the real nsys behind stand-in counters."""

import json
import time
from pathlib import Path

import pytest

from support import nsys_gpu, nvml
from support.tools import DSW_AGENT, until

pytestmark = pytest.mark.long


@pytest.fixture
def live(machine, box):
    return lambda **options: machine.doctor("--live", cwd=box.folder, **options)


def pauses(machine):
    return [pause["ended_by"] for pause in machine.amperf.pauses]


def test_it_spends_one_pause_on_the_record_and_keeps_amperfds_own_words(machine, box, live):
    machine.counters()
    machine.serve()
    report = live(env={"SECRET": "hunter2"})
    assert "uses one pause of AMPerf" in report.stderr
    for name in ("live_pause", "live_counters", "live_nsys", "live_attach", "live_resume"):
        report.has(name, "ok")
    assert (pauses(machine), machine.amperf.breaches) == (["agent"], [])
    [gap] = json.loads(box.cli("gaps", "--json").stdout)["gaps"]
    assert (gap["cause"], gap["slots"][0]["note"]) == ("agent", "doctor --live")

    rest = transcript = Path(report["transcript"]).read_text()
    for words in (
        "profmetric --pause -t 600\n  | profmetric paused for 600s\n  exit 0",
        "profmetric --status\n  | Paused",
        "--gpu-metrics-devices=help\n  | Possible",
        "dsw_agent profile ",
        "--gpu-metrics-devices=help\n  | Possible",
        "profmetric --resume\n  | profmetric resumed",
        "profmetric --status\n  | Collecting",
    ):
        _, found, rest = rest.partition(words)
        assert found, f"{words!r} is missing or out of order in\n{transcript}"
    assert "hunter2" not in transcript
    assert box.pids("--start-agent") == list(box.path("/run/tmp").iterdir()) == []


def test_with_no_daemon_the_gap_is_on_record_all_the_same(machine, box, live):
    report = live()
    report.has("live_counters", "skipped", "needs a working nsys")
    report.has("live_resume", "ok")
    assert (pauses(machine), box.pids("serve")) == (["agent"], [])
    machine.serve()
    assert len(json.loads(box.cli("gaps", "--json").stdout)["gaps"]) == 1


BUSY = "Already under profiling"


def on(call, action):
    return f'case "$*" in *--help) ;; {call}) {action};; esac'


@pytest.mark.parametrize(
    ("counters", "finding"),
    [
        (
            {"script": on("*=help", f"echo {BUSY}; exit")},
            ("live_counters", "fault", "another process holds", "dcgm-exporter"),
        ),
        (
            {"script": on("*=help", "echo ERR_NVGPUCTRPERM; exit")},
            ("live_counters", "fault", "you may not read", "CAP_SYS_ADMIN"),
        ),
        ({"drops_metrics": True}, ("live_nsys", "fault", "it has no GPU metrics", "transcript")),
        (
            {"script": on("*=help", f"grep -qs all $starts && echo {BUSY} && exit")},
            ("live_nsys", "fault", "after nsys stopped collecting", "dsw-agent run"),
        ),
        (
            {
                "script": on("start*=all*", f"echo '{nsys_gpu.BUSY_BEFORE_2025}'; exit 1"),
                "version": "2024.3.2",
            },
            ("live_nsys", "fault", "another process holds", "transcript"),
        ),
    ],
    ids=["busy", "forbidden", "no metrics", "busy after stop", "busy under an old nsys"],
)
def test_counters_that_are_not_free(machine, box, live, counters, finding):
    machine.counters(**counters)
    live().has(*finding)
    assert (pauses(machine), box.pids("--start-agent")) == (["agent"], [])


def test_one_crash_of_an_old_nsys_is_no_fault_of_the_counters(machine, box, live):
    crash = "mkdir /run/crashed 2> /dev/null && echo Connection reset by peer && exit 1"
    machine.counters(on("start*=all*", crash), "2023.1.1")
    report = live()
    report.has("live_counters", "ok")
    report.has("live_nsys", "ok")
    assert box.path("/run/crashed").exists() and pauses(machine) == ["agent"]
    assert "--gpu-metrics-device=all" in Path(report["transcript"]).read_text()


@pytest.mark.parametrize(
    ("script", "finding"),
    [
        ("", ("ok", "two GPUs at once")),
        (
            on("start*devices=1*", f"echo {BUSY}; exit 1"),
            ("warning", "another process holds", "Do not use `--gpus`"),
        ),
    ],
    ids=["works", "fails"],
)
def test_two_gpus_are_tried_at_once(machine, live, script, finding):
    machine.gpus(nvml.A100, nvml.A100)
    folder = machine.counters(script, bus_ids=[nvml.bus_id(0), nvml.bus_id(1)])
    live().has("live_gpus", *finding)
    devices = {start["devices"] for start in nsys_gpu.starts(folder)} - {None, "all"}
    assert devices == ({"0"} if script else {"0", "1"}) and pauses(machine) == ["agent"]


def test_in_a_hold_it_does_not_wait_and_says_whose_hold_it_is(machine, box, live):
    machine.serve()
    box.cli("hold", "--for", "8h", "--reason", "night benchmark")
    report = live()
    report.has("hold", "warning", "root has set a hold until", "dsw-agent hold --end")
    report.has("live_pause", "warning", "night benchmark", "when the hold has ended")
    assert pauses(machine) == []


def test_just_before_a_planned_hold_it_does_not_wait_either(machine, box, live):
    machine.serve()
    soon = time.strftime("%H:%M", time.localtime(time.time() + 180))
    assert box.cli("hold", "--from", soon, "--for", "8h", "--reason", "night").returncode == 0
    live().has("live_pause", "warning", "night", "when the hold has ended")
    assert pauses(machine) == []


def test_a_slot_is_no_longer_than_max_time_allows(machine, live):
    machine.configure(rest="slots: {max_time: 20s}")
    report = live()
    report.has("live_pause", "ok")
    assert "up to 20s without monitoring" in report.stderr


def test_a_refused_pause_is_in_the_transcript(machine, live):
    machine.amperf.fail("pause", "fail", "fail", "fail")
    report = live()
    report.has("live_pause", "fault", "the collector did not answer", "transcript")
    assert Path(report["transcript"]).read_text().count("did not answer\n  exit 1") == 3


def test_a_failing_resume(machine, box, live):
    machine.serve()
    machine.amperf.fail("resume", *["fail"] * 100)
    live().has("live_resume", "fault", "did not resume", "transcript")


def test_a_resume_that_no_status_confirms(machine, box, live):
    machine.amperf.fail("status", *["fail"] * 100)
    live().has("live_resume", "warning", "does not confirm", "transcript")


def test_hopper_is_tried_without_a_pause(machine, box, live):
    machine.gpus(nvml.H20)
    live().has("live_pause", "skipped", "needed no pause")
    assert pauses(machine) == []


def test_an_interrupted_trial_resumes_amperf_and_keeps_its_transcript(machine, box):
    machine.counters(on("start*=all*", "touch /run/started; exec sleep 100"))
    doctor = box.spawn(DSW_AGENT, "doctor", "--live", cwd=box.folder)
    until(box.path("/run/started").exists)
    box.sh(f"kill -TERM {box.pids('doctor', '--live')[0]}")
    assert doctor.wait(60) == 130
    assert (pauses(machine), box.pids("--start-agent"), box.pids("serve")) == (["agent"], [], [])
    [transcript] = box.folder.glob("dsw-agent-doctor-*.txt")
    assert "profmetric resumed" in transcript.read_text()


def test_no_pause_is_spent_if_the_transcript_cannot_be_kept(machine, box):
    done = box.cli("doctor", "--live", cwd="/proc")
    assert done.returncode == 1
    assert "cannot write the transcript /proc/" in done.stderr
    assert pauses(machine) == []
