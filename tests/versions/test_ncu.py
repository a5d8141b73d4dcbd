import json
import re
from pathlib import Path

from support.tools import cli

LINE = "--set full -k regex:add --target-processes all -s 1 -c 1 -fo out true"


def test_the_real_ncu_takes_the_call_that_is_made_from_a_users_line(in_tmp_path, agent):
    done = cli("profile", "--", "ncu", *LINE.split())
    assert "ncu profiled no launch" in done.stderr, done.stderr
    # It has got as far as the job, which fails where there is no driver.
    log = Path("out.run/segment-001.log").read_text()
    assert re.search("No kernels were profiled|The application returned an error code", log)


def test_its_own_report_is_counted_and_read(samples, bench, agent):
    bench.script({"sample": str(samples["addConstDouble"])})
    done = bench.profile(f"-- ncu {LINE}")
    assert done.returncode == 0, done.stderr
    assert bench.segments("status", "launches") == [("ok", 1)]

    report = json.loads(cli("report", "--json", "out.ncu-rep").stdout)
    (kernel,) = report["kernels"]
    assert kernel["name"].startswith("addConstDouble(")
    assert kernel["total_ns"] > 0 and kernel["dram_percent"] > 0
    assert report["warnings"] == []
