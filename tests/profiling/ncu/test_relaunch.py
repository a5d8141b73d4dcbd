"""The loop of `--relaunch`, against the stand-in and a real daemon."""

from pathlib import Path

import pytest

from dsw_agent.host.processes import look_up
from support.tools import cli, until

pytestmark = [pytest.mark.needs("ncu"), pytest.mark.long]


def ranges(bench):
    flags = [start["flags"] for start in bench.starts]
    return [(int(each.get("launch-skip", 0)), int(each.get("launch-count", 0))) for each in flags]


def test_every_launch_is_recorded_once_with_one_range_per_window(bench, brief_windows):
    bench.script({"stall_after": 10}, {}, launches=30)
    result = bench.profile("--relaunch --wait 0 -- ncu -o out true")
    assert result.returncode == 0, result.stderr
    assert bench.recorded() == list(range(1, 31))
    first, second, *_ = ranges(bench)
    assert first == (0, 0) and second in ((10, 7), (10, 8))  # four fifths, rounded down
    assert len(brief_windows.settled()) == len(bench.starts)
    assert brief_windows.amperf.breaches == []
    assert len(bench.resets) == 1  # the later ones ended by themselves
    assert not Path("out.ncu-rep").exists()  # it would show a part as the whole


def test_a_lost_report_is_made_up_for_within_the_users_skip_and_count(bench, brief_windows):
    bench.script({"stall_after": 10, "on_signal": "truncate"}, {}, launches=99)
    result = bench.profile("--relaunch -- ncu -s 5 -c 12 -o out true")
    assert result.returncode == 0, result.stderr
    assert bench.recorded() == list(range(6, 18))
    assert bench.segments("status", "launch_skip")[:2] == [("failed", 5), ("ok", 5)]
    assert "Failed to load report file" in bench.manifest["segments"][0]["problem"]


def test_a_job_that_ends_with_a_range_leaves_no_empty_segment(bench, brief_windows):
    bench.script({"stall_after": 2}, {}, launches=3)
    assert bench.profile("--relaunch -- ncu -o out true").returncode == 0
    assert [skip for skip, _ in ranges(bench)] == [0, 2, 3]
    assert bench.segments("launches", "status") == [(2, "ok"), (1, "ok")]


def test_a_job_that_fits_runs_once_and_leaves_no_worker_behind(bench, agent):
    result = bench.profile("--relaunch -- ncu -o out sh -c 'sleep 100 >&- 2>&- & echo $! >pid'")
    assert (result.returncode, ranges(bench)) == (0, [(0, 0)])
    assert not look_up(int(Path("pid").read_text()))


def test_a_job_that_fails_ends_the_run_with_its_code(bench, agent):
    result = bench.profile("--relaunch -- ncu -c 9 -o out sh -c 'exit 7'")
    assert (result.returncode, len(bench.starts)) == (7, 1)
    assert "--launch-skip=5 --launch-count=4 " in result.stderr


def test_a_window_that_reaches_no_launch_stops_the_run(bench, brief_windows):
    bench.script({"stall_after": 0})
    result = bench.profile("--relaunch -- ncu -s 3 -o out true")
    assert (result.returncode, len(bench.starts), bench.manifest["state"]) == (124, 1, "failed")
    assert "recorded nothing: no progress in a slot of " in result.stderr
    assert ": ncu finished no launch after skipping 3" in result.stderr


def test_two_lost_reports_in_a_row_stop_the_run(bench, brief_windows):
    lost = {"on_signal": "truncate"}
    bench.script(lost | {"stall_after": 10}, lost | {"stall_after": 2}, launches=30)
    result = bench.profile("--relaunch -- ncu -o out true")
    assert (result.returncode, len(bench.starts)) == (124, 2)
    assert ": ncu profiled 2 launches, and kept none" in result.stderr


def test_launches_of_several_processes_stop_the_run_and_are_kept(bench, brief_windows):
    bench.script({"stall_after": 4, "processes": 2})
    result = bench.profile("--relaunch -- ncu -o out true")
    assert result.returncode == 125 and "launches of 2 processes" in result.stderr
    assert bench.recorded() == [1, 2, 3, 4]


def test_max_segments_ends_the_run_with_the_line_that_goes_on(bench, brief_windows):
    bench.script({"stall_after": 2})
    result = bench.profile("--relaunch --max-segments 1 -- ncu -o out true")
    assert (result.returncode, bench.recorded()) == (0, [1, 2])
    assert "--max-segments 1 is reached" in result.stderr and "--launch-skip=2 " in result.stderr


def test_max_disk_shortens_the_ranges_and_then_ends_the_run(bench, brief_windows):
    bench.script({"stall_after": 6, "bytes": 100_000}, {"bytes": 100_000}, launches=99)
    result = bench.profile("--relaunch --max-disk 1MB -- ncu -o out true")
    assert result.returncode == 0 and "--max-disk 1 MB is reached" in result.stderr
    assert ranges(bench) == [(0, 0), (6, 3)]
    assert sum(path.stat().st_size for path in bench.folder.iterdir()) < 1_000_000


def test_it_never_yields_and_a_cancel_ends_it(bench, make_agent):
    agent = make_agent(fair_share=0.1).start()
    bench.script({"stall_after": 2})
    run = bench.stalled(agent, "--relaunch -- ncu -o out true")
    agent.acquire(time=1)
    until(lambda: agent.metric("queue_oldest_wait_seconds") > 0.5)
    cli("cancel", 1)
    assert run.wait(60) == 124
    assert bench.segments("launches", "ended_by") == [(2, "cancelled")]
