"""Findings, drift and comparisons, on generated training in which one thing is wrong."""

import itertools
import re
import shlex

import numpy as np
import pytest

from dsw_agent.errors import UsageError
from dsw_agent.report.answers.kernels import name_filter
from report.exports import CALLS, EPOCH, METRIC_NAMES, MS, Export, Phase, train
from report.reporting import by_name, report_of

KERNELS = tuple(f"kernel{n}" for n in range(5))
NCCL = ("ncclDevKernel_AllReduce",)
HEALTHY = {
    "data": Phase(0.2),
    "forward": Phase(10, KERNELS),
    "backward": Phase(20, KERNELS, tid=101),
}


def record(folder, *segments, steps=20, seed=0, **options):
    """One segment for each dictionary of phases that differ from a healthy step's."""
    folder.mkdir(exist_ok=True)
    for number, phases in enumerate(segments):
        merged = HEALTHY | phases
        with Export(
            folder / f"{number}.sqlite", started=EPOCH + 100 * number, seconds=20
        ) as export:
            train(export, steps, merged, seed=10 * seed + number, **options)
    return folder


def only_finding(folder, kind):
    findings = report_of(folder)["findings"]
    assert [finding["kind"] for finding in findings] == [kind], findings
    return findings[0]


def significant(comparison):
    rows = (row for table in ("ranges", "gpus", "kernels") for row in comparison[table])
    return {row["name"] for row in rows if row["significant"]}


def test_a_healthy_run_has_no_findings_and_no_drift(tmp_path):
    report = report_of(record(tmp_path, {}, {}, {}, jitter=0.05))
    assert (report["findings"], report["range_drift"], report["idle_drift"]) == ([], [], [])


@pytest.mark.parametrize("ranges", ["steps", "warm-up", "none"])
def test_start_up_and_warm_up_are_not_the_steady_state(tmp_path, ranges):
    phases = {"_data": Phase(np.array([900, *[0.2] * 19])), "_work": Phase(30, KERNELS)}
    with Export(tmp_path / "a.sqlite") as export:
        export.copies(1, 0, 500 * MS, 10**9)
        export.launch("fill", [500 * MS], [501 * MS], [MS])
        if ranges == "warm-up":
            phases["_data"] = Phase(np.array([*[100] * 12, *[0.2] * 8]))
            export.nvtx("Warmup", 600 * MS, 2200 * MS)
        train(export, 20, phases, start=600 * MS, step="step" if ranges == "steps" else None)
    report = report_of(tmp_path)
    (gpu,) = report["gpus"]
    assert gpu["idle_ns"] > 0.4 * gpu["span_ns"]
    assert gpu["steady"]["idle_ns"] < 0.05 * gpu["steady"]["span_ns"]
    assert report["findings"] == []


def test_a_first_segment_of_warm_up_is_not_the_steady_state(tmp_path):
    report = report_of(record(tmp_path, {"data": Phase(200)}, {}, {}))
    assert (report["findings"], report["range_drift"]) == ([], [])


def test_a_gpu_that_waits_for_data_names_the_range(tmp_path):
    finding = only_finding(record(tmp_path, {"data": Phase(30)}), "gpu_idle")
    assert finding["share"] == pytest.approx(0.5, abs=0.01)
    assert (finding["cause"], finding["where"]) == ("input", "data") and "background" in finding[
        "message"
    ]


def test_many_tiny_kernels_get_the_advice_for_launches(tmp_path):
    phases = dict.fromkeys(["forward", "backward"], Phase(2, KERNELS, launches=100, busy=0.2))
    assert "CUDA graphs" in only_finding(record(tmp_path, phases), "gpu_idle")["message"]


def test_without_ranges_idle_time_names_the_call_and_says_to_add_ranges(tmp_path):
    starts = np.arange(40) * 10 * MS
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels("k", starts, 2 * MS)
        export.calls("OSRT_API", "read", starts + MS, 8 * MS)
    assert re.search(r"in `read` for 8\d%.*NVTX", only_finding(tmp_path, "gpu_idle")["message"])


def test_idle_time_that_the_metrics_contradict_is_a_warning_and_no_finding(tmp_path):
    times = np.arange(0, 400 * MS, MS)
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels("k", times[::10], MS)
        export.metrics(0, times, dict.fromkeys([*METRIC_NAMES, "SM Active"], np.full(400, 95)))
    report = report_of(tmp_path)
    assert report["findings"] == []
    assert "work that the trace does not show" in report["warnings"][0]


def test_launch_calls_without_kernels_are_a_warning_and_no_finding(tmp_path):
    starts = np.arange(40) * 10 * MS
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx("step", starts, starts + 10 * MS)
        export.copies(1, starts, 5 * MS, 8)
        export.calls(CALLS, "cudaLaunchKernel_v7000", starts, 5)
    report = report_of(tmp_path)
    assert report["findings"] == []
    assert "launched kernels, but nsys recorded none" in report["warnings"][0]


def test_copies_that_no_kernel_hides_are_found(tmp_path):
    starts = np.arange(40) * 10 * MS
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels("k", starts, 3 * MS)
        export.copies(2, starts + MS, 9 * MS, 9 * 10**7)
    finding = only_finding(tmp_path, "copies")
    assert finding["share"] == pytest.approx(0.7, abs=0.01)
    assert "Device-to-Host: 90 MB a step at 10 GB/s" in finding["message"]


@pytest.mark.parametrize(
    ("changes", "kinds", "words"),
    [
        ([(0.2, 15)] * 3, ["communication"], "takes 3[23]%"),
        ([(0.2, 11), (10.2, 1), (0.2, 11)], ["straggler"], r"GPU 1 \(process 200\).* `data`"),
    ],
    ids=["all wait", "equal steps"],
)
def test_communication_and_a_slow_rank_are_told_apart(tmp_path, changes, kinds, words):
    for rank, (data_ms, nccl_ms) in enumerate(changes):
        with Export(tmp_path / f"rank{rank}.sqlite") as export:
            phases = HEALTHY | {"data": Phase(data_ms), "sync": Phase(nccl_ms, NCCL, launches=1)}
            train(export, 20, phases, pid=100 + 100 * rank, device=rank, seed=rank)
    report = report_of(tmp_path)
    assert [finding["kind"] for finding in report["findings"]] == kinds
    assert re.search(words, report["findings"][0]["message"])
    assert "nccl" not in report["top_kernel"]["name"]


def test_a_kernel_with_much_of_the_time_is_found_and_gets_its_ncu_line(tmp_path):
    folder = record(tmp_path, {"backward": Phase(20, ("void attention<float>(int)",))})
    assert only_finding(folder, "kernel")["share"] == pytest.approx(0.65, abs=0.01)
    words = shlex.split(report_of(folder)["top_kernel"]["ncu_command"])
    assert words[:4] == ["dsw-agent", "profile", "--", "ncu"]
    assert " ".join(words[6:]) == "-k attention --set full -s 20 -c 3 --kill yes YOUR_COMMAND"


@pytest.mark.parametrize(
    ("launches", "ms", "options"),
    [
        (1, 1, "--set full -s 0 -c 1"),
        (4, 1, "--set full -s 2 -c 2"),
        (50, 100, "--set full -s 20 -c 1"),
        (50, 2000, "--section SpeedOfLight -s 2 -c 1"),
    ],
)
def test_the_ncu_line_asks_for_less_of_a_rare_or_long_kernel(tmp_path, launches, ms, options):
    with Export(tmp_path / "a.sqlite", seconds=200) as export:
        export.kernels("k", np.arange(launches) * ms * MS, ms * MS)
    assert f"-k k {options} --kill yes" in report_of(tmp_path)["top_kernel"]["ncu_command"]


def test_idle_time_that_is_spread_over_ranges_names_the_largest(tmp_path):
    waits = {"mix": Phase(12), "sort": Phase(11), "log": Phase(10), "plot": Phase(9)}
    with Export(tmp_path / "a.sqlite") as export:
        train(export, 20, HEALTHY | waits | {"_last": Phase(1, KERNELS)})
    message = only_finding(tmp_path, "gpu_idle")["message"]
    assert "parts are `mix` (28%), `sort` (26%), `log` (24%)" in message and "NVTX" not in message


def test_each_ncu_filter_matches_its_own_kernel_alone():
    names = [
        "void at::native::each<(int)4, at::Add<float>>(int, T2)",
        "void at::native::each<(int)4, at::Mul<float>>(int, T2)",
        "void at::native::each<(int)44, at::Mul<float>>(int, T2)",
        "void each<(int)4>(float *)",
        "void each<(int)4>(float *, int)",
        "odd name+(",
    ]
    for name in names:
        *base, _, pattern = name_filter(name, names)
        assert base == ["--kernel-name-base", "demangled"]
        assert [each for each in names if re.search(pattern.removeprefix("regex:"), each)] == [name]


@pytest.mark.parametrize("in_one_segment", [False, True])
def test_a_slowdown_names_the_innermost_range_that_grew_without_any_gpu(tmp_path, in_one_segment):
    waits = [np.repeat([10, 35, 65], 12)] if in_one_segment else [10, 35, 65]
    no_gpu = {"forward": Phase(20), "backward": Phase(30)}
    record(tmp_path, *({"data": Phase(ms)} | no_gpu for ms in waits), steps=36)
    finding = only_finding(tmp_path, "slowdown")
    assert finding["share"] == pytest.approx(55 / 115, abs=0.02)
    assert "Look in `data`" in finding["message"]
    rows = by_name(report_of(tmp_path)["range_drift"])
    assert rows.keys() == {"step #", "data"}
    medians = rows["step #"]["first_median_ns"], rows["step #"]["last_median_ns"]
    assert medians == pytest.approx([60 * MS, 115 * MS], rel=0.02)


def test_idle_time_that_grows_outside_any_range_is_a_slowdown(tmp_path):
    for number, wait in enumerate([0.2, 5]):
        with Export(tmp_path / f"{number}.sqlite", started=EPOCH + 20 * number) as export:
            train(export, 200, {"_wait": Phase(wait), "_work": Phase(30, KERNELS)}, step=None)
    assert "idle time of GPU 0 grew from 3% to 16%" in only_finding(tmp_path, "slowdown")["message"]


def test_drift_is_null_with_too_few_steps(tmp_path):
    assert report_of(record(tmp_path, {}, {"data": Phase(9)}, steps=3))["range_drift"] is None


def test_step_chooses_a_range_that_is_not_detected(tmp_path):
    record(tmp_path, {}, step=None)
    assert report_of(tmp_path)["steps"]["name"] == "data"
    assert report_of(tmp_path, step="forward")["steps"]["name"] == "forward"
    with pytest.raises(UsageError, match=r"(?s)no NVTX range .* `backward`, `forward`"):
        report_of(tmp_path, step="typo")


@pytest.mark.parametrize("name", ["step", "step 7", "step #"])
def test_step_takes_a_numbered_name_in_any_form(tmp_path, name):
    assert report_of(record(tmp_path, {}, steps=2), step=name)["steps"]["name"] == "step #"


@pytest.mark.parametrize("step", ["step {}", None])
def test_a_comparison_names_what_changed_whatever_the_runs_lengths(tmp_path, step):
    old = record(tmp_path / "old", {"data": Phase(12)}, {"data": Phase(12)}, step=step, steps=100)
    new = record(tmp_path / "new", {}, steps=150, step=step, seed=1)
    report = report_of(new, against=old)
    comparison = report["comparison"]
    data = by_name(comparison["ranges"])["data"]
    assert (data["before_ns"], data["after_ns"]) == pytest.approx([12 * MS, 0.2 * MS], rel=0.01)
    assert significant(comparison) == {"data", "idle"} | ({"step #"} if step else set())
    assert comparison["steps"]["change_percent"] == pytest.approx(-28, abs=1)
    kernel = by_name(comparison["kernels"])["kernel0"]
    assert kernel["after_ns"] == pytest.approx(5.88 * MS, rel=0.01)


def test_a_part_that_is_gone_or_new_is_compared_with_zero(tmp_path):
    old = record(tmp_path / "old", {"optimizer": Phase(5, ("adam",))})
    new = record(tmp_path / "new", {"optimizer": Phase(1, ("fused",))}, step="iteration")
    report = report_of(new, against=old)
    kernels = by_name(report["comparison"]["kernels"])
    assert (kernels["adam"]["change_percent"], kernels["fused"]["change_percent"]) == (-100, None)
    assert significant(report["comparison"]) == {
        "iteration",
        "optimizer",
        "compute",
        "adam",
        "fused",
    }
    assert "A step is `step #` in the old run" in report["warnings"][-1]


@pytest.mark.parametrize("steps", [4, 30])
def test_two_runs_of_the_same_noisy_code_do_not_differ(tmp_path, steps):
    runs = [record(tmp_path / str(n), {}, steps=steps, jitter=0.15, seed=n) for n in range(6)]
    for old, new in itertools.pairwise(runs):
        comparison = report_of(new, against=old)["comparison"]
        assert not comparison["steps"]["significant"] and significant(comparison) == set()
