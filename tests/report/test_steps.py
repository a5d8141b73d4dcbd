"""The step is one turn of the main loop, timed from start to start, with ranges or without."""

import numpy as np
import pytest

from dsw_agent.errors import UsageError
from report import jobs
from report.exports import EPOCH, MS, Export, Phase, train
from report.jobs import ADAM, ADD, BF16, DOWN, EMBED, MUL, NORM, SQRT, UP, Job, repeat
from report.reporting import causes, report_of

HEALTHY_MS = 18.73
NORM_BACKWARD = "void at::native::GammaBetaBackwardCUDAKernel<float, float>(long, long)"
with_and_without_ranges = pytest.mark.parametrize("ranges", [True, False])


@pytest.fixture
def steps_of(tmp_path):
    return lambda job, **options: report_of(job.nsys(tmp_path / "a.sqlite", **options))["steps"]


def ms(value, rel=0.01):
    return pytest.approx(value * MS, rel=rel)


def step(job, number, name="step {}"):
    with job.range(name.format(number)):
        job.train()


@with_and_without_ranges
def test_a_load_between_the_ranges_counts(tmp_path, ranges):
    def play(load_ms, work_ms):
        def body(job, number):
            job.cpu(1000 * load_ms)
            with job.range(f"iteration{number}"):
                job.copy(UP, 10, 1 << 20)
                job.kernel(BF16, 1000 * work_ms)
                job.sync()

        return repeat(20, body).nsys(tmp_path / f"{load_ms}.sqlite", ranges=ranges)

    report = report_of(play(0, 15), against=play(50, 10))
    change = report["comparison"]["steps"]
    assert (change["before_ns"], change["after_ns"], change["significant"]) == (
        ms(60),
        ms(15),
        True,
    )
    assert report["steps"]["name"] == ("iteration#" if ranges else "step")
    assert [each["cause"] for each in report["comparison"]["findings_gone"]] == ["input"]


def test_recordings_with_and_without_ranges_and_from_both_profilers_agree(tmp_path):
    job = repeat(12, step)
    old = job.nsys(tmp_path / "a.sqlite", ranges=False)
    change = report_of(job.torch(tmp_path / "b.json"), against=old)["comparison"]["steps"]
    assert (change["before_ns"], change["after_ns"]) == (ms(HEALTHY_MS), ms(HEALTHY_MS))
    assert not change["significant"]


@with_and_without_ranges
def test_a_save_in_every_20th_step_is_a_finding_with_its_period_and_place(tmp_path, ranges):
    def body(job, number):
        step(job, 1000 + number)
        if number % 20 == 19:
            with job.range("save"):
                job.copy(DOWN, 5000, 10**8, pageable=True)
                job.sync()
                job.cpu(1000 * 20 * HEALTHY_MS - 5000)

    report = report_of(repeat(101, body).nsys(tmp_path / "a.sqlite", ranges=ranges))
    steps, (finding,) = report["steps"], report["findings"]
    assert (steps["mean_ns"], steps["median_ns"]) == (ms(2 * HEALTHY_MS), ms(HEALTHY_MS))
    assert (finding["kind"], finding["share"]) == ("slow_steps", pytest.approx(0.5, abs=0.01))
    assert finding["where"] == steps["slowest"][0]["where"] == ("save" if ranges else None)
    assert f"5 of 100 steps (every 20 steps: {1000 * ranges + 19}, " in finding["message"]
    assert len(steps["slowest"]) == 10
    assert steps["slowest"][0]["started"] == pytest.approx(EPOCH + 19 * HEALTHY_MS / 1000, abs=0.01)


def test_steps_that_wait_for_input_now_and_then_are_the_loaders_finding(tmp_path):
    def body(job, number):
        job.cpu(150_000 * (number % 8 == 7))
        step(job, number)

    report = report_of(repeat(65, body).nsys(tmp_path / "a.sqlite"))
    assert causes(report) == ["gpu_idle/input"]
    assert "in 8 of 64 steps" in report["findings"][0]["message"]


def test_a_fix_of_a_rare_stall_is_significant_though_the_median_stays(tmp_path):
    def play(name, stall_ms):
        def body(job, number):
            job.cpu(1000 * stall_ms * (number % 16 == 9))
            step(job, number)

        return repeat(70, body).nsys(tmp_path / name)

    change = report_of(play("new.sqlite", 0), against=play("old.sqlite", 200))["comparison"][
        "steps"
    ]
    assert change["significant"] and change["change_percent"] == pytest.approx(-38, abs=3)


def test_the_gpus_period_counts_when_the_cpu_runs_ahead(steps_of):
    def body(job, number):
        with job.range(f"ProfilerStep#{number}"):
            job.forward()

    assert steps_of(repeat(8, body))["mean_ns"] == ms(18.15)


@with_and_without_ranges
def test_an_evaluation_after_the_training_is_left_out_and_named(steps_of, ranges):
    job = repeat(30, step)
    with job.range("eval"):
        for number in range(40):
            with job.range(f"step {number}"):
                job.copy(UP, 50, 1 << 20)
                job.forward(layers=2)
                job.item()
    steps = steps_of(job, ranges=ranges)
    assert steps["mean_ns"] == ms(HEALTHY_MS) and steps["count"] in (29, 30)
    assert "in other loops" in steps["left_out"][0]


def test_an_evaluation_in_every_epoch_does_not_make_the_epoch_the_step(steps_of):
    def epoch(job, _):
        for _ in range(10):
            job.train()
        for name in (MUL, SQRT, "argmax", "topk"):
            job.kernel(name, 20)

    assert steps_of(repeat(5, epoch))["median_ns"] == ms(HEALTHY_MS)


def test_micro_batches_are_parts_of_one_step(steps_of):
    def body(job, _):
        for _ in range(4):
            job.copy(UP, 50, 1 << 20)
            job.forward()
        job.kernel(ADAM, 500)

    assert steps_of(repeat(10, body))["mean_ns"] == ms(4 * 18.2 + 0.5)


def test_steps_that_differ_in_a_kernels_variant_are_the_same_step(steps_of):
    variants = [BF16.replace("128x128", size) for size in ("128x128", "256x128", "64x64")]
    assert steps_of(repeat(30, lambda job, n: job.train(variants[n % 3])))["mean_ns"] == ms(
        HEALTHY_MS
    )


def test_a_clear_range_wins_even_if_it_holds_several_turns(steps_of):
    def body(job, number):
        with job.range(f"step {number}"):
            for _ in range(3):
                job.train()

    assert steps_of(repeat(6, body))["mean_ns"] == ms(3 * HEALTHY_MS)


def test_any_range_that_occurs_once_in_each_step_names_it(steps_of):
    steps = steps_of(repeat(9, lambda job, number: step(job, 50 + number, "round {}")))
    assert (steps["name"], steps["source"], steps["mean_ns"]) == (
        "round #",
        "ranges",
        ms(HEALTHY_MS),
    )
    assert {each["number"] for each in steps["slowest"]} == set(range(50, 58))


@pytest.mark.parametrize("name", ["batch {}", "DALI:[DALI][Executor] RunCPU", "XlaModule:step {}"])
def test_a_background_threads_ranges_are_never_the_step(steps_of, name):
    job = repeat(12, lambda job, _: job.train())
    job.ranges += [(name.format(n), n * 5 * MS, (n + 1) * 5 * MS - 1, 777) for n in range(44)]
    steps = steps_of(job)
    assert (steps["source"], steps["mean_ns"]) == ("kernels", ms(HEALTHY_MS))


def test_a_loop_in_a_second_thread_is_found_there(steps_of):
    job = Job()
    with job.on_thread(1):
        for number in range(9):
            step(job, number, "[Executor] _forward_step {}: 1 ctx")
    assert steps_of(job)["name"] == "[Executor] _forward_step #: # ctx"


def test_a_workers_process_does_not_give_the_step(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        train(export, 20, {"work": Phase(10)}, step="train")
        for pid in (101, 102):
            train(export, 90, {"decode": Phase(3)}, step="load sample {}", pid=pid)
    assert report_of(tmp_path)["steps"]["mean_ns"] == ms(10)


def test_copies_alone_can_form_a_loop(steps_of):
    assert steps_of(repeat(20, lambda job, _: job.copy(UP, 3000, 10**8)))["mean_ns"] == ms(3)


def test_kernels_with_one_name_are_told_apart_by_their_grids(steps_of):
    def body(job, _):
        for blocks in (512, 512, 2048, 512, 128):
            job.kernel("stencil", 1000, blocks=blocks)
        job.copy(UP, 1, 8)
        job.sync()

    assert steps_of(repeat(20, body))["count"] >= 19


@with_and_without_ranges
def test_the_layers_of_one_forward_pass_are_no_steps(tmp_path, ranges):
    job = Job()
    with job.range("step 1"):
        job.forward(layers=24)
    report = report_of(job.nsys(tmp_path / "a.sqlite", ranges=ranges))
    assert report["steps"] is None and "one step at most" in report["no_steps"]


@pytest.mark.parametrize(("since", "until"), [(0.2, 0.7), (0.6, 1.4)])
def test_a_segment_that_is_shorter_than_a_step_has_none(tmp_path, since, until):
    job = repeat(2, lambda job, _: job.forward(layers=24))
    origin, length = job.kernels[0][1], (job.gpu_free - job.kernels[0][1]) / 2
    since, until = (origin + round(share * length) for share in (since, until))
    with Export(tmp_path / "a.sqlite", seconds=(until - since) / 1e9) as export:
        for name, start, end, *_ in job.kernels:
            if since <= start and end <= until:
                export.kernels(name, start - since, end - start)
    assert "one step at most" in report_of(tmp_path)["no_steps"]


def backward(job, layers):
    with job.on_thread(1):
        for _ in range(layers):
            for name in (BF16, NORM_BACKWARD, BF16, MUL):
                job.kernel(name, 500)


def test_the_layers_of_a_backward_pass_are_no_steps(steps_of):
    job = Job()
    backward(job, 12)
    assert steps_of(job) is None


def test_both_passes_make_a_step_though_the_main_thread_launches_neither(steps_of):
    def body(job, _):
        with job.on_thread(2):
            for name in (EMBED, NORM, BF16):
                job.kernel(name, 1000)
        backward(job, 1)

    assert steps_of(repeat(12, body))["mean_ns"] == ms(5)


def test_one_turn_that_holds_two_threads_does_not_make_layers_steps(steps_of):
    job = Job()
    for layer in range(12):
        for name in (BF16, NORM):
            job.kernel(name, 500)
        with job.on_thread(1 if layer == 0 else 0):
            for name in (BF16, MUL):
                job.kernel(name, 500)
    job.kernel(ADAM, 500)
    assert steps_of(job) is None


def test_a_kernel_that_runs_twice_in_a_step_does_not_halve_it(steps_of):
    job = Job()
    for part in range(3):  # a step and a half
        job.kernel(SQRT, 100)
        if part == 1:
            job.kernel(ADAM, 100)
            continue
        job.copy(UP, 50, 1 << 20)
        job.forward()
    job.kernel(SQRT, 100)
    assert steps_of(job)["mean_ns"] == ms(18.5)


def test_loading_the_weights_before_a_single_step_is_no_loop_of_steps(steps_of):
    job = Job()
    for _ in range(300):
        job.copy(UP, 5000, 10**8, pageable=True)
    job.train()
    assert steps_of(job) is None


def test_the_late_steps_of_a_slowdown_are_not_slow_steps(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        train(export, 90, {"data": Phase(np.geomspace(2, 60, 90)), "work": Phase(5)})
    assert causes(report_of(tmp_path)) == ["slowdown"]


def test_a_benchmark_with_no_input_has_steps(steps_of):
    job = Job()
    job.kernel("void at::native::distribution_elementwise_grid_stride_kernel<float>(int)", 100)
    for _ in range(10):
        job.forward()
    job.kernel(SQRT, 5)
    assert steps_of(job)["mean_ns"] == ms(18.15)


@with_and_without_ranges
def test_start_up_is_left_out_however_many_steps_it_has(steps_of, ranges):
    job = Job()
    for _ in range(300):  # the weights, which take longer than all steps
        job.copy(UP, 5000, 10**8, pageable=True)
    job.sync()
    for number in range(20):
        job.cpu(300_000 * (number in (1, 2, 3)))
        step(job, number)
    steps = steps_of(job, ranges=ranges)
    assert steps["mean_ns"] == ms(HEALTHY_MS) and "steps of start-up" in steps["left_out"][0]


def test_the_empty_range_that_ends_a_trace_ends_the_last_step(tmp_path):
    job = repeat(1, lambda job, number: step(job, number, "ProfilerStep#{}"))
    with job.range("ProfilerStep#1"):
        job.sync()
    assert report_of(job.torch(tmp_path / "a.json"))["steps"]["mean_ns"] == ms(HEALTHY_MS)


def test_a_range_named_warmup_in_every_step_is_not_start_up(steps_of):
    def body(job, number):
        with job.range("forward_backward_warmup"):
            job.kernel(NORM, 10)
        step(job, number)

    assert steps_of(repeat(12, body))["count"] == 11


def test_a_slow_first_step_of_a_later_segment_is_not_start_up(tmp_path):
    for number, first in enumerate([10, 90]):
        with Export(tmp_path / f"{number}.sqlite", started=EPOCH + 20 * number) as export:
            train(export, 11, {"work": Phase(np.array([first, *[10] * 10]))}, jitter=0)
    steps = report_of(tmp_path)["steps"]
    assert (steps["count"], steps["max_ns"], steps["mean_ns"]) == (20, 90 * MS, 14 * MS)
    assert steps["segment_medians_ns"] == [10 * MS, 10 * MS]


def test_the_step_that_a_segment_cuts_ends_the_one_before(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx(["step 1", "step 2"], [0, 30 * MS], [20 * MS, None])
    assert report_of(tmp_path)["steps"]["mean_ns"] == 30 * MS


def test_a_segment_of_another_loop_is_not_mixed_in(tmp_path):
    repeat(20, lambda job, _: job.train()).nsys(tmp_path / "1.sqlite")

    def evaluate(job, _):
        job.copy(UP, 50, 1 << 20)
        job.forward(layers=2)

    repeat(20, evaluate).nsys(tmp_path / "2.sqlite", started=EPOCH + 9)
    steps = report_of(tmp_path)["steps"]
    assert (steps["mean_ns"], steps["segment_medians_ns"][1]) == (ms(HEALTHY_MS), None)


def test_findings_use_the_whole_span_where_the_loop_is_a_small_part(tmp_path):
    job = repeat(10, step)
    for number in range(30):
        job.cpu(50_000)
        job.kernel(f"export_{chr(97 + number % 26)}{chr(97 + number // 26)}", 100)
    report = report_of(job.nsys(tmp_path / "a.sqlite"))
    assert causes(report) == ["gpu_idle/cpu"] and report["findings"][0]["ns_per_step"] is None
    assert "in no loop" in report["steps"]["left_out"][0]


def test_step_is_part_of_the_caches_key_and_must_give_steps(tmp_path):
    def body(job, number):
        with job.range(f"step {number}"):
            for _ in range(2):
                with job.range("half"):
                    job.kernel(ADD, 5000)
                    job.sync()

    job = repeat(8, body)
    with job.range("once"):
        job.kernel(jobs.SQRT, 1)
    path = job.nsys(tmp_path / "a.sqlite")
    means = [report_of(path, step=name)["steps"]["mean_ns"] for name in (None, "half", None)]
    assert means == [ms(10), ms(5), ms(10)]
    with pytest.raises(UsageError, match="no segment holds two starts"):
        report_of(path, step="once")
