"""Jobs with several ranks: who is profiled, launchers, and NCCL's kernels."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.nsight import nsight
from support.tools import cli

pytestmark = pytest.mark.needs("ncu")


def as_rank(number):
    job = {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": os.getcwd()}
    return {"env": os.environ | job | {"LOCAL_RANK": str(number)}}


def test_the_first_rank_to_ask_records_and_the_others_do_not_wait_for_it(bench, agent):
    os.mkfifo("barrier")
    words = "profile", "--", "ncu", "-o", "r%q{LOCAL_RANK}", "sh", "-c"
    first = agent.spawn(*words, "cat barrier", **as_rank(1))
    with open("barrier", "w"):
        second = cli(*words, "echo $LOCAL_RANK; exit 3", **as_rank(0))
    assert (second.returncode, second.stdout) == (3, "0\n") and "without ncu" in second.stderr
    assert first.wait(60) == 0
    assert bench.recorded(Path("r1.run")) == [1, 2, 3, 4, 5] and not Path("r0.run").exists()


@pytest.mark.parametrize("line", ["--relaunch -- ncu true", "-- ncu --communicator tcp true"])
def test_what_needs_all_ranks_is_refused_in_one(bench, line):
    result = bench.profile(line, **as_rank(0))
    assert result.returncode == 125 and "ranks (LOCAL_WORLD_SIZE=2)" in result.stderr


def test_ranks_inside_one_slot_all_record(bench, agent):
    os.mkfifo("barrier")
    rank = "dsw-agent profile -- ncu --communicator tcp -o r%q{LOCAL_RANK}"
    launcher = f"LOCAL_RANK=0 {rank} cat barrier & LOCAL_RANK=1 {rank} tee barrier; wait"
    line = f"  LOCAL_WORLD_SIZE=2 dsw-agent run -- sh -c {shlex.quote(launcher)}"
    assert bench.follow(line).returncode == 0
    assert bench.recorded(Path("r0.run")) == bench.recorded(Path("r1.run")) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("version", "children"), [("2023.1.1", "all"), ("2026.1.0", None)])
def test_the_line_for_a_launcher_works_and_profiles_its_children(bench, agent, version, children):
    bench.script(real=str(nsight(version).ncu))
    Path("bin/torchrun").write_text("#!/bin/sh\n")
    Path("bin/torchrun").chmod(0o755)
    refusal = bench.profile("-- torchrun --no-python ncu -o 'r%q{RANK}' true")
    assert refusal.returncode == 125 and bench.follow(refusal.stderr).returncode == 0
    (start,) = bench.starts
    assert start["job"] == ["torchrun", "--no-python", "true"]
    assert start["flags"].get("target-processes") == children


def test_an_old_ncu_that_found_no_launch_is_told_to_look_at_child_processes(bench, agent):
    old = str(nsight("2023.1.1").ncu)
    bench.script(real=old, launches=0)
    errors = bench.profile("-- ncu -o out true").stderr
    bench.script(real=old)
    assert bench.follow(errors).returncode == 0
    assert bench.starts[-1]["flags"]["target-processes"] == "all"


@pytest.mark.parametrize("own", ["", "-k 'regex:Reduce|Dev|^add'"], ids=["alone", "combined"])
@pytest.mark.long
def test_a_hang_in_nccl_gets_a_filter_that_leaves_it_out(samples, bench, agent, own):
    bench.script({"nccl_after": 2})
    run = bench.stalled(agent, f"--relaunch -- ncu {own} -o out true")
    assert any("usually hangs" in line for line in run.stderr)
    run.terminate()
    errors = run.stderr.read()
    assert "NCCL kernel ncclDevKernel_AllReduce" in errors and "checkpoint" not in errors
    assert bench.follow(errors).returncode == 0
    assert bench.recorded(Path("out.try2.run")) == [1, 2, 3, 4, 5]

    def real_ncu_selects(report, pattern):
        words = [nsight().ncu, "--import", report, "--kernel-name", pattern]
        return re.findall(r"^  (\w+)\(", subprocess.check_output(words, text=True), re.MULTILINE)

    plain, nccl = samples["addConstDouble"], Path("nccl.ncu-rep")
    nccl.write_bytes(plain.read_bytes().replace(b"addConstDouble", b"ncclDevKernel_"))
    pattern = bench.starts[-1]["flags"]["kernel-name"]
    assert real_ncu_selects(nccl, "regex:.") == ["ncclDevKernel_"]
    assert real_ncu_selects(nccl, pattern) == []
    assert real_ncu_selects(plain, pattern) == ["addConstDouble"]
