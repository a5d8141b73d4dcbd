"""An ncu run under the owner's controls, and on some of the GPUs."""

import os
from pathlib import Path

import pytest

from support import nvml
from support.tools import cli

pytestmark = pytest.mark.needs("ncu")


@pytest.fixture
def eight_gpus(make_agent, monkeypatch, tmp_path):
    for name, value in nvml.stub_nvml(tmp_path, *nvml.EIGHT).items():
        monkeypatch.setenv(name, value)
    return make_agent(pause="never").start()  # or ncu would wait for a whole new window


@pytest.mark.parametrize(
    ("words", "reason"), [(("cancel", 1), "cancelled"), (("hold", "--for", "1h", "--now"), "hold")]
)
def test_a_stopped_run_shows_who_and_why_and_keeps_its_report(bench, agent, words, reason):
    bench.script({"stall_after": 2})
    run = bench.stalled(agent, "--relaunch -- ncu -o out true")
    cli(*words, "--reason", "night benchmark", env=os.environ | {"DSW_AGENT_USER": "owner"})
    errors = run.communicate()[1]
    assert run.returncode == 124 and "owner" in errors and "night benchmark" in errors
    assert bench.segments("launches", "ended_by") == [(2, reason)]


def test_max_time_limits_a_slot_that_needs_no_pause_and_a_relaunch_continues(bench, make_agent):
    make_agent(pause="never", slots={"max_time": 3}).start()
    bench.script({"stall_after": 4}, {})
    assert bench.profile("--relaunch -- ncu -o out true").returncode == 0
    assert bench.segments("launches", "ended_by") == [(4, "deadline"), (1, "job_exit")]


def test_the_job_the_clock_reset_and_the_next_line_keep_to_the_named_gpus(bench, eight_gpus):
    mine = "5,2"
    other = eight_gpus.hold(gpus=[nvml.uuid(0)], time="max")
    bench.script({"stall_after": 2}, {})
    job = "sh -c 'echo $CUDA_VISIBLE_DEVICES >> seen'"
    run = bench.stalled(eight_gpus, f"--gpus 5,2 -- CUDA_VISIBLE_DEVICES=0,2,5 ncu -o out {job}")
    assert len(eight_gpus.status()["holders"]) == 2
    cli("cancel", other.grant["id"] + 1)
    errors = run.communicate()[1]
    assert [reset["gpus"] for reset in bench.resets] == [mine]
    assert bench.manifest["gpus"] == ["NVIDIA A100"] * 2
    other.close()
    assert bench.follow(errors).returncode == 0
    assert Path("seen").read_text().split() == [mine, mine]


def test_the_line_that_resets_the_clocks_names_the_same_gpus(bench, eight_gpus):
    bench.script({"stall_after": 1}, reset_fails="no permission")
    run = bench.stalled(eight_gpus, "--gpus 5 -- ncu -o out true")
    cli("cancel", 1)
    line = "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=5 ncu --clock-control=reset"
    assert line in run.communicate()[1]


def test_a_count_without_kill_is_told_so_before_it_waits(bench, eight_gpus):
    eight_gpus.hold()
    for command, flags, told in [
        ("profile", "-c 3", True),
        ("profile", "-c 3 --kill yes", False),
        ("profile --relaunch", "-c 3", False),
        ("run", "-c 3", True),
        ("run", "-c 3 --kill no", False),
    ]:
        result = cli(*f"{command} --wait 0 -- ncu {flags} -o out true".split())
        assert (result.returncode, "Add `--kill yes`" in result.stderr) == (75, told)


def test_devices_that_the_slot_does_not_have_are_refused(bench, eight_gpus):
    result = bench.profile("--gpus 5 -- ncu --devices 5 -o out true")
    assert result.returncode == 125 and "sees only 1, numbered from 0" in result.stderr
