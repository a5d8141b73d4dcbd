"""GPU metrics, beside a monitor that holds the counters whenever it is not paused."""

import os
import shlex
from pathlib import Path

import pytest

from support import nvml
from support.nsight import job, nsight
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")

METRICS = "--gpu-metrics-device=all"  # every version takes this spelling


@pytest.mark.parametrize("version", ["2024.3.2", "2026.1.0"])
def test_counters_that_are_busy_before_the_pause_are_recorded_in_it(lab, agent, version):
    lab.nsys = str(nsight(version).nsys)
    lab.with_gpus(agent)
    run = lab.profile("--segment 0.5s --max-segments 2", METRICS, job("until=end", "exit=7"))
    run.until_segments(2)

    assert run.finish() == 7
    assert lab.metrics_at_each_start() == ["all", "all"]
    assert [segment["warning"] for segment in run.segments()] == [None, None]


def test_a_start_is_tried_again_until_the_counters_are_free(lab, agent):
    lab.with_gpus(agent)
    lab.spoil_nsys(
        'case "$*" in start*--gpu-metrics*) echo "$CUDA_VISIBLE_DEVICES" >> starts\n'
        '  [ $(wc -l < starts) -lt 3 ] && echo "GPU 0 - Already under profiling" && exit 1\n'
        "esac"
    )
    run = lab.start(["--", "CUDA_VISIBLE_DEVICES=0,1", *lab.line(METRICS, job("range=x"))])
    assert run.wait() == 0
    assert Path("starts").read_text() == "0,1\n" * 3
    assert len(run.segments("ok")) == 1


@pytest.mark.long
def test_after_two_segments_without_their_metrics_no_more_pauses_are_spent(lab, agent):
    lab.with_gpus(agent, drops_metrics=True)
    run = lab.profile("--segment 0.5s --max-segments 3", METRICS, job("until=end"))
    segments = run.until_segments(3)

    assert run.finish() == 0
    assert all("no GPU metrics" in s["warning"] and "step" in run.names(s) for s in segments)
    assert "continues as --trace-only" in run.stderr
    assert "no GPU metrics in 3 of 3 segments" in run.stderr.splitlines()[-1]
    assert sum(len(gap["slots"]) for gap in agent.settled()) == 2


def test_metrics_that_no_pause_can_give_are_refused_without_one(lab, agent):
    assert "finds no GPU" in cli("profile", "--", *lab.line(METRICS)).stderr

    lab.spoil_nsys('case "$*" in *--gpu-metrics*) echo "0 - ERR_NVGPUCTRPERM"; exit 1;; esac')
    assert "--cap-add=SYS_ADMIN" in cli("profile", "--", *lab.line(METRICS)).stderr
    assert agent.amperf.pauses == []


@pytest.fixture
def eight_gpus(lab, make_agent, monkeypatch):
    environment = nvml.stub_nvml(lab.path, *nvml.EIGHT)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return make_agent(max_pause=600, margin=10, evict_after=60).start()


def test_two_runs_on_different_gpus_record_side_by_side_in_one_pause(lab, eight_gpus):
    lab.with_gpus(eight_gpus, bus_ids=[nvml.bus_id(n) for n in range(8)])
    script = 'echo $CUDA_VISIBLE_DEVICES > sees-$0; exec "$@"'
    runs = []
    for gpu in "27":
        line = lab.line(f"{METRICS} -o on-{gpu}", ["sh", "-c", script, gpu, *job("until=end")])
        runs.append(run := lab.start(["--gpus", gpu, "--", *line]))
        run.folder = lab.path / f"on-{gpu}.run"
        run.until_segments(1, "recording")
    assert [h["gpus"] for h in eight_gpus.status()["holders"]] == [[nvml.uuid(2)], [nvml.uuid(7)]]
    until(Path("sees-7").exists)

    assert [run.finish() for run in runs] == [0, 0]
    first, second = (run.segments("ok")[0] for run in runs)
    assert second["started"] < first["ended"]
    assert len(eight_gpus.amperf.pauses) == 1
    assert Path("sees-2").read_text() == "2\n"
    assert lab.metrics_at_each_start() == ["cuda-visible", "7"]
    assert "only this slot's GPUs" in runs[1].stderr


def test_an_old_nsys_gets_its_own_numbers_for_the_slots_gpus(lab, eight_gpus):
    lab.nsys = str(nsight("2024.3.2").nsys)
    lab.with_gpus(eight_gpus, bus_ids=[nvml.bus_id(n) for n in reversed(range(8))])

    def plan(flags):
        return cli("profile", "--dry-run", "--gpus", "0,2", "--", *lab.line(flags))

    assert "--gpu-metrics-device=7,5" in shlex.split(plan(METRICS).stdout)
    assert "they are 7,5" in plan("--gpu-metrics-device=0").stderr
    assert "out.run" not in os.listdir()
