"""The whole way: `profile` records a real loop under real nsys, and `report` tells the truth."""

import json
import sys

import pytest

from support.nsight import NO_CPU_DATA
from support.tools import cli

# The job notes when its steps began, so that a busy machine cannot fail the test.
JOB = """
import json, sys, time, nvtx
load, work, save = map(float, sys.argv[2:])
starts = []
for number in range(81):
    time.sleep(load)
    with nvtx.annotate(f"iteration {number}"):
        starts.append(time.monotonic_ns())
        time.sleep(work)
    if save and number % 20 == 15:
        with nvtx.annotate("save"):
            time.sleep(save)
json.dump(starts, open(sys.argv[1], "w"))
"""


@pytest.mark.long
@pytest.mark.needs("nsys")
def test_a_load_between_the_ranges_and_a_rare_save_are_seen_and_their_fix_confirmed(
    agent, tmp_path
):
    starts = {}
    for name, *seconds in (("before", "0.05", "0.01", "1.2"), ("after", "0", "0.015", "0")):
        nsys = "nsys", "profile", "--trace=nvtx", *NO_CPU_DATA, "-o", name
        job = sys.executable, "-c", JOB, f"{name}.txt", *seconds
        assert cli("profile", "--", *nsys, *job, cwd=tmp_path).returncode == 0
        starts[name] = json.loads((tmp_path / f"{name}.txt").read_text())

    def true_mean(name, count):
        return pytest.approx((starts[name][-1] - starts[name][-1 - count]) / count, rel=0.05)

    before = json.loads(cli("report", "before", "--json", cwd=tmp_path).stdout)
    steps, finding = before["steps"], before["findings"][0]
    assert (steps["name"], steps["mean_ns"]) == ("iteration #", true_mean("before", steps["count"]))
    assert (finding["kind"], finding["where"]) == ("slow_steps", "save")
    assert sorted(step["number"] for step in steps["slowest"][:4]) == [15, 35, 55, 75]

    after = json.loads(cli("report", "after", "--against", "before", "--json", cwd=tmp_path).stdout)
    change = after["comparison"]["steps"]
    assert change["after_ns"] == true_mean("after", after["steps"]["count"])
    assert change["change_percent"] < -50
    assert change["significant"]
    gate = "--against", "after", "--fail-if-slower", "10"
    assert cli("report", "before", *gate, cwd=tmp_path).returncode == 3
