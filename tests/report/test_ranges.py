"""The tree of ranges and each GPU's time, against counts made one nanosecond at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsw_agent.report.range_names import fold
from dsw_agent.report.summary import arrays
from dsw_agent.report.summary.intervals import Union, cut, without_overlap
from dsw_agent.report.summary.tree import MAX_DEPTH, Tree
from report.exports import CALLS, EPOCH, MS, Export
from report.reporting import by_name, by_path, report_of

INTERVALS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 25)), min_size=1, max_size=9)


def columns(intervals):
    return np.array([(start, start + length) for start, length in intervals]).T.copy()


@pytest.mark.parametrize(
    ("name", "folded"),
    [
        ("step 559", "step #"),
        ("iter_7", "iter_#"),
        ("iteration7", "iteration#"),
        ("conv1 fp16 3d", "conv1 fp16 3d"),
        ("blocks.12.attn, op_id = 4", "blocks.#.attn, op_id = #"),
    ],
)
def test_a_number_that_touches_no_letter_is_folded(name, folded):
    assert fold(name) == folded


@given(INTERVALS, INTERVALS)
def test_a_union_covers_each_instant_once(intervals, queries):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "ROWS_PER_CHUNK", 2)
        covered = {t for start, length in intervals for t in range(start, start + length)}
        union = Union(*columns(intervals))
        free = [len(set(range(s, s + n)) - covered) for s, n in queries]
        assert union.uncovered(*columns(queries)).tolist() == free
        assert (union.ends - union.starts).sum() == len(covered)


@given(INTERVALS, st.lists(st.integers(0, 70), max_size=6))
def test_pieces_keep_every_instant_and_lie_between_two_edges(intervals, edges):
    starts, ends = columns(sorted(intervals))
    covered = sorted({t for start, length in intervals for t in range(start, start + length)})
    edges = np.array(sorted(edges), np.int64)
    _, opens, closes, places = cut(*without_overlap(starts, ends, -1), edges)
    instants = [(t, n) for a, b, n in zip(opens, closes, places, strict=True) for t in range(a, b)]
    assert sorted(instants) == [(t, np.count_nonzero(edges <= t)) for t in covered]


@given(INTERVALS)
def test_a_ranges_parent_is_the_last_to_begin_of_those_that_contain_it(intervals):
    intervals = sorted(intervals, key=lambda each: (each[0], -each[1]))
    starts, ends = columns(intervals)
    names = np.arange(len(starts))
    tree = Tree(list(map(str, names)))
    tree.add(1, 1, np.stack([starts, ends, names, names, 0 * names]))
    paths = []
    for number, end in enumerate(ends):
        around = [paths[other] for other in range(number) if ends[other] >= end]
        paths.append("\0".join([*around[-1:], str(number)]))
    assert sorted(tree.paths) == sorted(paths)


def test_each_instant_of_a_gpu_counts_once_as_the_first_use_that_applies(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels(["a", "b"], [100, 110], [20, 20])
        export.kernels("ncclDevKernel_AllReduce(x)", 125, 25)
        export.copies(1, [90, 140], [15, 20], 8)
        export.on_gpu("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", 200, 7, graphId=1)
    report = report_of(tmp_path)
    uses = [report["gpus"][0][f"{use}_ns"] for use in ("compute", "communication", "copy", "idle")]
    assert (report["gpus"][0]["span_ns"], uses) == (117, [37, 20, 20, 40])


def test_the_span_is_the_recorded_time_between_the_first_and_last_activity(tmp_path):
    for number, has_kernel in enumerate([False, True, False, True]):
        with Export(tmp_path / f"{number}.sqlite", started=EPOCH + number, seconds=0.1) as export:
            export.nvtx("wait", 0, 99 * MS)
            if has_kernel:
                export.kernels("k", 30 * MS, 10 * MS)
    report = report_of(tmp_path)
    assert (report["gpus"][0]["span_ns"], report["gpus"][0]["idle_ns"]) == (210 * MS, 190 * MS)
    assert report["ranges"][0]["idle_ns"] == (59 + 30) * MS


def test_a_launch_belongs_to_the_ranges_of_its_thread_and_of_the_main_thread(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        for pid in (100, 200):  # the same correlation ids, in another process
            export.nvtx(["step 1", "backward"], [0, 10], [100, 50], pid=pid)
        export.nvtx("hook", 20, 30, tid=101)
        export.nvtx("loader", 20, 30, tid=102)
        export.launch("k", [25, 40], [60, 200], [5, 7], tid=101)  # they run later
        export.launch("k", [5], [70], [11])
        export.calls(CALLS, "cudaLaunchKernel", 70, 1, pid=200, correlationId=1)
        export.kernels("k", 300, 13, pid=200, device=1, correlationId=1)
        export.kernels("launched before the segment", 0, 3, correlationId=0)
    rows = by_path(report_of(tmp_path)["ranges"])
    assert {
        path: (row["launches"], row["kernel_ns"], row["idle_ns"]) for path, row in rows.items()
    } == {
        "step #": (4, 36, 81),
        "step #/backward": (2, 12, 40),
        "step #/backward/hook": (1, 5, 0),
        "step #/backward/loader": (0, 0, 0),
    }


def test_requests_that_overlap_are_not_each_others_parents(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx("server", 0, None, kind=75, domain=1)
        export.nvtx(["request 1", "request 2"], [0, 5], [100, 20], kind=60, domain=1)
    (row,) = report_of(tmp_path)["ranges"]
    assert (row["path"], row["count"]) == (["server:request #"], 2)


def test_pushes_without_a_pop_do_not_make_an_endless_tree(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx("open", np.arange(5000), 9000)
    report = report_of(tmp_path)
    assert (len(report["ranges"]), report["nvtx"][0]["count"]) == (MAX_DEPTH, 5000)
    assert "every push has its pop" in report["warnings"][0]


def test_metrics_are_means_over_a_gpus_span_and_over_a_ranges_kernels(tmp_path):
    times = np.arange(0, 1000, 100)
    active = np.array([99, 80, 60, 0, 0, 20, 20, 99, 99, 99])
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx(["first", "second"], [0, 50], [40, 90])
        export.launch("k", [10, 60], [150, 500], [150, 200])
        export.metrics(0, times, {"SMs Active [Throughput %]": active, "SM Issue": times})
    report = report_of(tmp_path)
    ranges = by_name(report["ranges"])
    assert ranges["first"]["metrics"] == {"sm_active_percent": 66.67}
    assert ranges["second"]["metrics"] == {"sm_active_percent": 20}
    assert report["gpus"][0]["metrics"] == {"sm_active_percent": round(14000 / 550, 2)}


def test_idle_time_is_charged_to_a_cuda_call_or_else_to_the_main_threads_os_call(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(arrays, "ROWS_PER_CHUNK", 1)
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels("k", [0, 110], 10)
        export.calls(CALLS, ["cuMemAlloc", "cudaMalloc"], [22, 20], [5, 10], tid=101)
        export.calls("OSRT_API", "read", 5, 75)
        export.calls("OSRT_API", "poll", 0, 200, tid=102)
    idle = {row["name"]: row["idle_ns"] for row in report_of(tmp_path)["idle_calls"]}
    assert idle == {"read": 60, "[outside any traced call]": 30, "cudaMalloc": 10}
