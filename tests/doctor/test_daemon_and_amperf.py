"""`doctor` on the daemon, the GPUs and AMPerf. Each fault is provoked, and gets its remedy."""

import shutil

import pytest

from doctor.machine import CONFIG, SOCKET
from support import nvml
from support.sandbox import GID, GROUP, UID
from support.tools import DSW_AGENT, ROOT, until

pytestmark = pytest.mark.long


def test_a_healthy_instance_passes_every_check_and_no_pause_is_spent(machine, box):
    machine.nsys()
    machine.driver()
    machine.serve()
    report = machine.doctor()
    assert {check["status"] for check in report["checks"]} == {"ok"}
    report.has("gpus", "ok", "1 x NVIDIA A100 (ampere), with driver 570.86.15")
    report.has("pause", "ok", "Slots need AMPerf paused: GPU 0 is Ampere, not Hopper")
    assert machine.amperf.calls("pause") == machine.amperf.calls("resume") == []
    assert list(box.path("/run/tmp").iterdir()) == []
    manual = (ROOT / "docs/operating.md").read_text()
    assert [check for check in report["checks"] if f"`{check['name']}`" not in manual] == []


def test_no_daemon_and_a_wrong_config_are_shown_with_their_remedies_as_plain_text(machine, box):
    machine.gpus(nvml.Gpu("[red]A\x1b[2J", 7))
    box.write(CONFIG, "retension: 1d\n")
    done = box.cli("doctor")
    assert done.returncode == 1
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[0].startswith(f"fault daemon No daemon is listening at {SOCKET}")
    assert lines[1].startswith("-> Start one with `dsw-agent serve --detach`")
    assert lines[2].startswith(f"fault config {CONFIG}, line 1: unknown key 'retension'")
    assert "serve --check" in lines[3]
    assert r"1 x [red]A\x1b[2J" in lines[4]
    assert lines[-1] == "2 faults and 1 warning."


def test_socket_rights(machine, box):
    machine.configure(rest=f"socket_group: {GROUP}")
    machine.serve()
    machine.doctor(user=True).has("socket", "fault", "may not use", "`socket_group`")
    member = machine.doctor(user=True, groups=[GID])
    member.has("socket", "ok", f"the group {GROUP}")
    member.has("amperf", "ok", "collecting")  # by the daemon's word

    box.sh(f"chmod 666 {SOCKET}; chmod 777 /run/dsw-agent; echo 'oops: 1' >> {CONFIG}")
    box.sh(machine.doctor().command("socket", "warning", "Anyone may use"))
    report = machine.doctor()
    assert report.command("socket", "warning", "Anyone may replace") == "chmod o-w /run/dsw-agent"
    report.has("config", "warning", "unknown key 'oops'", "will not start again")


def test_a_config_that_the_daemon_has_not_loaded(machine, box):
    machine.serve()
    machine.configure(rest="slots: {margin: 5s}")
    reload = machine.doctor().command("config", "warning", "has not loaded it yet")
    box.cli(*reload.split()[1:])
    machine.doctor().has("config", "ok")
    machine.configure(rest="state_dir: /run/elsewhere")
    box.cli("reload")
    machine.doctor().has("config", "warning", "old value of state_dir", "restart")


def test_a_socket_path_that_cannot_be_one(machine):
    report = machine.doctor(env={"DSW_AGENT_SOCKET": f"{CONFIG}/agent.sock"})
    report.has("daemon", "fault", "Not a directory", "$DSW_AGENT_SOCKET")


def test_a_frozen_daemon(machine, box):
    box.sh(f"kill -STOP {machine.serve()}")
    machine.doctor().has("daemon", "fault", "does not answer", "kill -CONT")


def test_a_daemon_of_another_version_in_another_container(machine, box):
    old = box.folder / "old/dsw_agent"
    shutil.copytree(ROOT / "agent/dsw_agent", old)
    (old / "version.py").write_text('__version__ = "0.0.1"\n')
    box.cli("serve", "--detach", env={"PYTHONPATH": str(old.parent)})
    report = machine.doctor(prefix=["unshare", "--pid", "--fork", "--mount-proc"])
    report.has("daemon", "warning", "0.0.1 runs in another container", "dsw-agent install")


def test_a_ledger_that_cannot_be_written(machine, box):
    box.sh("mkdir /var/lib/dsw-agent; mount -t tmpfs -o size=1m tmpfs /var/lib/dsw-agent")
    machine.serve()
    box.run("sh", "-c", "head -c 2M /dev/zero > /var/lib/dsw-agent/filler")
    assert box.cli("run", "--", "true").returncode == 125
    machine.doctor().has("daemon", "fault", "cannot write the ledger", "Free some space")


def test_a_ledger_that_was_replaced_does_not_stop_profiling(machine, box):
    machine.serve()
    box.sh(f"rm -r /var/lib/dsw-agent; {DSW_AGENT} run -- true")
    machine.doctor().has("daemon", "warning", "ledger", "still works")


def test_a_resume_that_keeps_failing(machine, box):
    machine.serve()
    machine.amperf.fail("resume", *["fail"] * 100)
    box.cli("run", "--", "true")
    until(lambda: len(machine.amperf.calls("resume")) > 1)
    machine.doctor().has("daemon", "fault", "AMPerf has not resumed", "expire by itself")


@pytest.mark.parametrize(
    ("init", "message", "remedy"),
    [
        (0, "NVML lists none", "--gpus all"),
        (nvml.DRIVER_NOT_LOADED, "Driver Not Loaded", "Load the NVIDIA driver"),
        (nvml.VERSION_MISMATCH, "mismatch", "libnvidia-ml"),
        ("crash", "crashed", "nvidia-smi"),
    ],
)
def test_no_usable_gpu(machine, init, message, remedy):
    machine.gpus(init=init)
    report = machine.doctor()
    report.has("gpus", "fault", message, remedy)
    report.has("pause", "ok", "Slots need AMPerf paused: the GPUs are unknown")


def test_no_nvml_library(machine, box):
    (box.folder / "libnvidia-ml.so.1").write_text("")  # it hides any real one too
    machine.doctor().has("gpus", "fault", "Library Not Found", "--gpus all")


def test_gpus_that_are_lost_forbidden_or_masked(machine):
    lost, closed = (
        nvml.Gpu("x", 7, handle_error=e) for e in (nvml.GPU_IS_LOST, nvml.NO_PERMISSION)
    )
    machine.gpus(lost, closed, nvml.Gpu("NVIDIA L20", 8, 8, gpm=1))
    report = machine.doctor()
    report.has("gpus", "warning", "GPU 0 cannot be queried", "nvidia-smi")
    report.has("gpus", "warning", "GPU 1 cannot be queried", "/dev/nvidia*")
    report.has("gpus", "warning", "GPU 2 may be a masked Hopper", "amperf.pause: never")


def test_a_name_is_a_hint_of_masking_but_never_spares_the_pause(machine):
    machine.gpus(nvml.Gpu("NVIDIA B200", 10, 10, gpm=1), nvml.Gpu("NVIDIA L20X", 8, 8))
    report = machine.doctor()
    report.has("gpus", "warning", "GPU 1 may be a masked Hopper")
    report.has("pause", "ok", "Slots need AMPerf paused")


def test_never_pausing_is_questioned_unless_every_gpu_is_hopper(machine):
    machine.configure("pause: never")
    machine.doctor().has("pause", "warning", "GPU 0 is Ampere", "amperf.pause: auto")
    machine.configure()
    machine.gpus(nvml.H20)
    machine.doctor().has("pause", "ok", "no pause: every GPU is Hopper")


def test_a_missing_amperfd(machine, box):
    machine.amperf.vanish()
    machine.doctor().has("amperf", "fault", "which the config names", "Correct `amperf.path`")
    box.write(CONFIG, "")
    machine.doctor().has("amperf", "ok", "nothing to pause")
    on_dsw = machine.doctor(env={"DSW_INSTANCE_ID": "dsw-1"})
    on_dsw.has("amperf", "warning", "this is a DSW instance", "`amperf.path`")
    machine.configure("pause: always")
    machine.serve()
    machine.doctor().has("amperf", "fault", "every slot is refused", "amperf.pause: auto")


def test_an_amperfd_that_cannot_be_run_or_trusted(machine, box):
    machine.amperf.path.chmod(0o644)
    machine.doctor().has("amperf", "fault", "Permission denied", "ls -lL")
    box.sh(f"chmod 755 {machine.amperf.path}; chown {UID} {machine.amperf.path}")
    machine.doctor().has("amperf", "fault", "another user could change", "chown root")
    assert machine.amperf.calls("status") == []


def test_an_amperfd_that_hangs_or_is_not_understood(machine):
    machine.amperf.fail("status", "fail", "hang")
    machine.doctor().has("amperf", "warning", "the collector did not answer", "doctor --live")
    machine.configure("call_timeout: 1s")
    machine.doctor().has("amperf", "fault", "no answer within 1s", "amperf.call_timeout")


def test_someone_elses_pause_is_told_from_the_agents(machine, box):
    machine.serve()
    machine.amperf.by_hand("--pause", "-t", 300)
    machine.doctor().has("amperf", "warning", "Someone else has paused it", "--resume")
    machine.amperf.by_hand("--resume")
    inside = machine.doctor(prefix=[DSW_AGENT, "run", "--"])
    inside.has("amperf", "ok", "The daemon has paused it")
