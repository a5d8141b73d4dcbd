import json

from support.nsight import job
from support.tools import cli


def report_of(path):
    done = cli("report", "--json", path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def count_of(name, report):
    return sum(row["count"] for row in report["nvtx"] if row["name"].lstrip(":") == name)


def test_a_job_is_recorded_in_segments_and_report_reads_them_all(lab, agent):
    steady = job("range=first", "pid=pid", "until=end", "exit=7")
    run = lab.profile("--segment 2s --max-segments 2", job=steady)
    first, second = run.until_segments(2)
    assert run.finish() == 7
    assert run.manifest["state"] == "finished"
    assert [(s["ended_by"], s["warning"]) for s in run.segments()] == [("deadline", None)] * 2
    assert (run.names(first), run.names(second)) == ({"first", "step"}, {"step"})
    lab.until_nothing_is_left()
    assert agent.settled() and agent.amperf.breaches == []

    report = report_of(run.folder)
    assert report["warnings"] == []
    # A range that is open at a segment's end is cut, and may count on either side.
    assert abs(count_of("step", report) - len(run.ranges(first) + run.ranges(second))) <= 3


def test_on_demand_records_only_the_capture(lab, agent):
    server = job("range=load", "pid=pid", "serve=end", "exit=7")
    run = lab.profile("--on-demand", job=server)
    run.job()
    assert agent.amperf.pauses == []

    load = "touch go-1; until [ -e done-1 ]; do sleep 0.05; done"
    capture = cli("capture", "out", "--", "sh", "-c", load)
    assert capture.returncode == 0, capture.stderr
    (segment,) = run.until_segments(1)
    assert str(run.folder / segment["report"]) in capture.stderr
    assert run.names(segment) == {"hot", "inside 1", "step"}
    assert cli("stop", "out").returncode == 0
    assert run.finish() == 7
    assert len(agent.settled()) == 1


def test_a_capture_range_is_recorded_without_a_pause(lab, agent):
    flags = "-c nvtx -p hot --capture-range-end=repeat"
    run = lab.profile(flags=flags, job=job("range=warm-up", "steady=1", "hot=0.1", "exit=7"))
    assert run.wait() == 7
    (segment,) = run.segments("ok")
    assert run.names(segment) == {"hot", "inside 1", "step"}
    assert agent.amperf.pauses == []


def test_ranges_are_kept_beside_a_second_nsys_that_starts_and_stops(lab, agent):
    lab.with_gpus(agent)
    flags = "-c nvtx -p hot --capture-range-end=repeat --gpu-metrics-device=all"
    run = lab.profile("--segment 1s", flags, job(*["hot=0.1", "steady=1"] * 3))
    assert run.wait() == 0
    ranges = [segment for segment in run.segments("ok") if not segment["metrics_only"]]
    assert [f"inside {n}" in run.names(s) for n, s in enumerate(ranges, 1)] == [True] * 3
    assert len(run.segments("ok")) >= 5
    lab.until_nothing_is_left()


def test_run_keeps_the_report_when_its_time_is_over(lab, agent):
    line = lab.line(job=job("flood=100000", "until=never"))
    done = cli("run", "--time", "6s", "--", *line)
    assert done.returncode == 124, done.stderr
    assert count_of("step", report_of("out.nsys-rep")) >= 100_000
    assert len(agent.settled()) == 1


def test_a_segment_ends_before_a_small_tmpdir_is_full(lab):
    """Its events need twice the room that there is, and a full TMPDIR would kill the job."""
    bursts = ["flood=1000", "steady=0.02"] * 500
    small = lab.small_disk(lab.temp, "120m")
    run = lab.profile("--trace-only --max-segments 1", job=job(*bursts, "exit=7"), prefix=small)
    assert run.wait() == 7
    (segment,) = run.segments()
    assert (segment["status"], segment["ended_by"]) == ("ok", "temp_space")
