"""`doctor` on the profilers, what they need, and what can block them."""

import shutil
import subprocess
from pathlib import Path

import pytest

from dsw_agent.host import permissions
from support.nsight import NO_CPU_DATA
from support.sandbox import UID
from support.tools import DSW_AGENT, until

pytestmark = pytest.mark.long

ONLY_PERFMON = ["setpriv", "--bounding-set=-sys_admin"]
AS_IN_DOCKER = ["setpriv", "--bounding-set=-sys_admin,-perfmon"]


def test_missing_profilers(machine, box):
    if any(Path("/usr/bin", name).exists() for name in ("nsys", "ncu")):
        pytest.skip("a profiler in /usr/bin cannot be taken off PATH")
    machine.nsys()
    box.sh("mkdir -p /usr/local/cuda/bin; rm /run/bin/ncu")
    report = machine.doctor()
    report.has("nsys", "ok", "at /run/bin/nsys")
    report.has("ncu", "warning", "not on PATH")

    box.sh("mount -t tmpfs tmpfs /usr/local/cuda/bin; mv /run/bin/nsys /usr/local/cuda/bin")
    report = machine.doctor()
    report.has("nsys", "fault", "not on PATH", "export PATH=/usr/local/cuda/bin:$PATH")
    report.has("cpu_sampling", "skipped")


def test_an_old_nsys_and_a_broken_ncu(machine):
    machine.program("nsys", "echo NVIDIA Nsight Systems version 2022.4.2.50-32196742v0")
    machine.program("ncu", "echo 'error while loading shared libraries' >&2; exit 127")
    report = machine.doctor()
    report.has("nsys", "fault", "Version 2022.4.2.50, at /run/bin/nsys, is too old", "2023.1 or")
    report.has("ncu", "fault", "error while loading shared libraries", "Install NVIDIA Nsight Comp")


def test_an_nsys_that_answers_but_cannot_record_is_not_ok(machine):
    refuse = '[ "$1" = start ] && [ "$2" != --help ] && { echo The profiler is broken; exit 1; }'
    machine.program("nsys", f'{refuse}\nexec {shutil.which("nsys")} "$@"')
    machine.doctor().has("nsys", "fault", "failed to record a short job", "another version")
    assert machine.amperf.calls("pause") == []


@pytest.mark.parametrize(
    ("driver", "options", "finding"),
    [
        ({}, {"prefix": AS_IN_DOCKER}, ("fault", "does not have it", "--cap-add=SYS_ADMIN")),
        ({}, {"user": True}, ("fault", "does not have it", "sudo")),
        ({}, {"user": True, "before": AS_IN_DOCKER}, ("fault", "does not have it", "--cap-add")),
        ({}, {"prefix": ["unshare", "--map-root-user"]}, ("fault", "user namespace", "rootless")),
        ({}, {"prefix": ONLY_PERFMON}, ("ok", "CAP_PERFMON")),
        (
            {"version": "560.35.03"},
            {"prefix": ONLY_PERFMON},
            ("fault", "does not have it", "--cap-add"),
        ),
        ({"admin_only": 0}, {"user": True}, ("ok", "lets everyone")),
    ],
)
def test_permission_for_the_counters(machine, driver, options, finding):
    machine.driver(**driver)
    if before := options.get("before"):
        options = {"prefix": [*before, f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]}
    machine.doctor(**options).has("counters", *finding)


def test_a_newer_driver_admits_whoever_can_read_its_profiler_device(machine, box):
    machine.driver(version="610.43.02")
    box.write("/proc/driver/nvidia/capabilities/profiler-device", "DeviceFileMinor: 4324\n")
    box.sh("mount -t tmpfs -o mode=755 tmpfs /dev; mknod -m 666 /dev/null c 1 3")
    device = "/dev/nvidia-caps/nvidia-cap4324"
    box.write(device, "", 0o400)
    machine.doctor(user=True).has("counters", "fault", "does not have it", device)
    box.sh(f"chmod a+r {device}")
    machine.doctor(user=True).has("counters", "ok", device)


@pytest.mark.parametrize(
    "words", [("run", "--", "true"), ("profile", "--", "nsys", "profile", "-o", "/run/out", "true")]
)
def test_missing_permission_is_told_before_a_pause_is_spent(machine, box, words):
    machine.nsys()
    machine.driver()
    machine.serve()
    machine.amperf.by_hand("--pause", "-t", 300)  # so that no pause of the agent's can begin
    command = box.spawn(*AS_IN_DOCKER, DSW_AGENT, *words)
    for line in command.stderr:
        assert "in line" not in line
        if "--cap-add=SYS_ADMIN" in line:
            break
    else:
        pytest.fail("no warning")
    assert machine.amperf.calls("pause") == []


def test_cpu_sampling_that_seccomp_or_the_kernel_forbids(machine, box):
    machine.program("nsys", f'[ $1 = status ] && exec {shutil.which("nsys")} "$@"')
    forbid, source = box.folder / "forbid", Path(__file__).with_name("no_perf_events.c")
    subprocess.run(["gcc", "-o", forbid, source], check=True)
    machine.doctor(prefix=[forbid]).has("cpu_sampling", "warning", "seccomp", "--cap-add=SYS_ADMIN")
    box.sh("echo 4 > /run/level; mount --bind /run/level /proc/sys/kernel/perf_event_paranoid")
    machine.doctor(prefix=[forbid]).has("cpu_sampling", "warning", "paranoid is 4", "sysctl")


def test_cpu_sampling_that_fails_for_no_known_cause(machine, box):
    if permissions.is_under_seccomp():
        pytest.skip("here a seccomp filter would be named as the cause")
    box.sh("echo 2 > /run/level; mount --bind /run/level /proc/sys/kernel/perf_event_paranoid")
    verdict = "CPU Profiling Environment (process-tree): Fail"
    machine.program("nsys", f"echo '{verdict}'")
    machine.doctor().has("cpu_sampling", "warning", "perf events do not work", "--sample=none")


def test_other_monitors_and_profilers_outside_a_slot(machine, box):
    # The real ncu exits at once without a driver, so it is a copy of sleep, like the monitors.
    for name in ("dcgm-exporter", "nv-hostengine", "dynolog", "ncu"):
        box.sh(f"cp /bin/sleep /run/{name}; /run/{name} 100 > /dev/null 2>&1 &")
        until(lambda name=name: box.pids(f"/run/{name}"))
    box.spawn(shutil.which("nsys"), "profile", *NO_CPU_DATA, "-o", "/run/stray", "sleep", "100")
    until(lambda: box.pids("--start-agent"))
    report = machine.doctor()
    report.has("monitors", "warning", "dcgm-exporter (process", "DCGM_FI_PROF_")
    report.has("monitors", "warning", "nv-hostengine (process", "dcgmi profile --pause")
    report.has("monitors", "warning", "dynolog (process", "stop dynolog")
    report.has("profilers", "warning", "nsys (process", "dsw-agent run --")
    report.has("profilers", "warning", "ncu (process")
    machine.doctor(user=True).has("profilers", "skipped", "Only root can tell")


@pytest.mark.parametrize(
    ("words", "flags"), [("run", ()), ("profile --on-demand", ("--session-new=mine",))]
)
def test_a_profiler_under_the_agent_is_not_reported(machine, box, words, flags):
    machine.serve()
    job = ("sh", "-c", "touch /run/began; sleep 100")
    line = shutil.which("nsys"), "profile", *flags, *NO_CPU_DATA, "-o", "/run/out", *job
    box.spawn(DSW_AGENT, *words.split(), "--", *line)
    until(box.path("/run/began").exists)
    machine.doctor().has("profilers", "ok")


def test_ncus_lock_file_and_its_folder(machine, box):
    folder = "/run/tmp/nvidia/nsight_compute"
    box.sh(f"mkdir -p {folder}; touch {folder}/lock.GPU-1 /run/tmp/nsight-compute-lock")
    for words in ("cannot create its lock file", "lock.GPU-1: Permission denied", "compute-lock"):
        box.sh(machine.doctor(user=True).command("ncu_lock", "fault", words))
    machine.doctor(user=True).has("ncu_lock", "ok")


def test_temporary_space(machine, box):
    box.sh("mount -o remount,size=1g /run/tmp")
    machine.doctor().has("temp_space", "warning", "1.07 GB free", "TMPDIR")
    box.sh("mount -o remount,size=64k /run/tmp; head -c 2M /dev/zero > /run/tmp/filler || true")
    machine.doctor().has("temp_space", "fault", "0 B free", "Free some space")
    machine.doctor(env={"TMPDIR": "/run/gone"}).has("temp_space", "fault", "/run/gone", "TMPDIR")
