"""Whatever a recording holds, the report comes out, and its times add up."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsw_agent.report import inputs
from dsw_agent.report.build import build
from dsw_agent.report.output import page, spreadsheet, terminal
from dsw_agent.report.summary import arrays
from report import jobs
from report.exports import EPOCH

TIMES = st.sampled_from([0, 1, 30, 2000, 50_000])
KERNELS = [jobs.ADD, jobs.FP32, jobs.FLASH, jobs.ADAM, jobs.LOSS, jobs.ALL_REDUCE, "mine"]
ACTIONS = st.one_of(
    st.tuples(st.just("kernel"), st.sampled_from(KERNELS), TIMES),
    st.tuples(st.just("copy"), st.sampled_from([jobs.UP, jobs.DOWN]), TIMES, st.just(10**6)),
    st.tuples(st.just("call"), st.sampled_from(["cudaMalloc", "cudaLaunchKernel"]), TIMES),
    st.tuples(st.just("cpu"), TIMES),
    st.tuples(st.sampled_from(["sync", "item", "overlap"])),
)
RANGES = st.sampled_from([None, "step {}", "data", "save", "warmup", "layer {}", "work"])
PARTS = st.lists(st.tuples(RANGES, st.integers(0, 1), st.lists(ACTIONS, max_size=5)), max_size=3)
LOOPS = st.lists(st.tuples(st.integers(1, 7), PARTS), min_size=1, max_size=3)


def play(loops):
    job = jobs.Job()
    for turns, parts in loops:
        for number in range(turns):
            for name, thread, actions in parts:
                start = job.now
                with job.on_thread(thread):
                    for action, *arguments in actions:
                        if action == "overlap":
                            job.gpu_free = job.now
                        else:
                            getattr(job, action)(*arguments)
                    if name:
                        job.ranges.append((name.format(number), start, job.now, job.thread))
    return job


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(LOOPS, min_size=1, max_size=2))
def test_every_moment_has_one_label_and_every_form_of_output_works(segments):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "ROWS_PER_CHUNK", 16)
        for number, loops in enumerate(segments):
            play(loops).nsys(Path(name, f"{number}.sqlite"), started=EPOCH + 100 * number)
        found = [inputs.find([path]) for path in (Path(name), Path(name, "0.sqlite"))]
        report = build(found[0], lambda _: None, against=found[1])

    for *_, duration, compute, communication, copy, idle in zip(
        *report.details.steps(), strict=True
    ):
        assert compute is None or compute + communication + copy + idle == duration
    for gpu in report.gpus:
        assert min(gpu.compute_ns, gpu.copy_ns, gpu.idle_ns, gpu.steady.idle_ns) >= 0
    assert sum(each.share for each in report.findings if each.kind != "slowdown") <= 1.001
    assert b"NaN" not in report.as_json() and "</html>" in page.render(report)
    terminal.show(report, [], long=True)
    spreadsheet.write(report, "comparison")
