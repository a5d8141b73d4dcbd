"""Steps, idle time and findings from GPU metrics alone."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest

from dsw_agent.report.steps import from_metrics
from report.reporting import recording, report_of
from report.watching import BACKWARD, FORWARD, STEP, Run, loop


def metrics_of(name, folder):
    """A copy of a real recording, without its events."""
    for source in recording(name).glob("*.sqlite"):
        with contextlib.closing(
            sqlite3.connect(shutil.copyfile(source, folder / source.name))
        ) as db:
            for (table,) in db.execute(
                "SELECT name FROM sqlite_master WHERE type='table'"
            ).fetchall():
                if table.startswith(("CUPTI_", "NVTX_", "OSRT_")):
                    db.execute(f"DROP TABLE {table}")
    return report_of(folder)


def idle_share(time):
    return time["idle_ns"] / time["span_ns"]


def causes(report):
    return [(finding["kind"], finding["cause"]) for finding in report["findings"]]


@pytest.mark.parametrize("name", ["h100-steps-before", "h100-steps-after", "h100-steps-graph"])
def test_real_metrics_give_the_step_and_the_idle_time_of_the_trace(name, tmp_path):
    traced, alone = report_of(recording(name)), metrics_of(name, tmp_path)
    assert alone["steps"]["source"] == "metrics"
    assert alone["steps"]["mean_ns"] == pytest.approx(traced["steps"]["mean_ns"], rel=0.08)
    assert idle_share(alone["gpus"][0]) == pytest.approx(idle_share(traced["gpus"][0]), abs=0.08)
    assert not [kind for kind, _ in causes(alone) if kind != "gpu_idle"]


@pytest.mark.parametrize(
    "name",
    [
        *("h100-known-serial", "h100-known-overlapped", "a100-back-to-back", "a100-tiny-kernels"),
        *("rtx3090-metrics", "rtx3060-stray-metric", "2x4090-no-kernels"),
    ],
)
def test_real_work_with_no_loop_that_samples_can_show_gives_no_step(name, tmp_path):
    assert metrics_of(name, tmp_path)["steps"] is None


def test_real_copies_are_not_taken_for_an_idle_gpu(tmp_path):
    assert causes(metrics_of("a100-isolated", tmp_path))[0] == ("copies", "not_overlapped")


def test_a_real_kernel_that_streams_memory_is_limited_by_dram(tmp_path):
    assert ("kernel", "memory") in causes(metrics_of("a100-back-to-back", tmp_path))


@pytest.mark.parametrize(
    ("sm", "percents", "expected"),
    [
        (95, {}, []),
        (30, {"Tensor Active": 0}, [("kernel", "occupancy")]),
        (95, {"DRAM Read Bandwidth": 80}, [("kernel", "memory")]),
        (95, {"Tensor Active": 0}, [("kernel", "precision")]),
    ],
)
def test_a_busy_gpu_is_judged_by_its_units(tmp_path, sm, percents, expected):
    run = Run(tmp_path / "run").metrics(loop(1, STEP[1:]), {FORWARD: sm, BACKWARD: sm}, **percents)
    assert causes(report_of(run.folder)) == expected


def starts_of(sm, dram):
    return from_metrics.step_starts(np.arange(len(sm)) * 100_000, np.array(sm), [np.array(dram)])


def model(layers, wait):
    """The samples of SM and DRAM activity in one step."""
    forward, backward = [(90, 10)] * 20 + [(60, 50)] * 10, [(95, 30)] * 45 + [(50, 70)] * 15
    return [(0, 0)] * wait + forward * layers + backward * layers + [(99, 80)] * 40


@pytest.mark.parametrize("seed", range(5))
def test_steps_are_found_however_long_each_waits_and_a_layer_is_not_one(seed):
    waits = np.random.default_rng(seed).choice([5, 40, 3000], 30)
    starts = starts_of(*zip(*(s for wait in waits for s in model(12, wait)), strict=True))
    found = np.diff(starts) / 100_000 - len(model(12, 0))
    assert len(found) >= 27
    assert any(found == pytest.approx(waits[n : n + len(found)], abs=5) for n in (1, 2))


def test_a_long_recording_of_short_steps_does_not_take_several_for_one(monkeypatch):
    monkeypatch.setattr(from_metrics, "_ENOUGH_POINTS", 4096)
    step = [(0, 0)] * 5 + [(90, 10)] * 12 + [(60, 50)] * 7 + [(99, 80)] * 9
    starts = starts_of(*zip(*step * 2500, strict=True))
    assert np.diff(starts).mean() == pytest.approx(len(step) * 100_000, rel=0.01)


@pytest.mark.parametrize("part", [slice(0, 700), slice(900, 2100), slice(0, 4000)])
def test_less_than_three_steps_give_none(part):
    assert len(starts_of(*zip(*(model(24, 0) * 2)[part], strict=True))) == 0
