"""Users' lines, split by the real ncu's help and checked by the real ncu."""

import os
import shlex
from pathlib import Path

import pytest

from dsw_agent.errors import AgentError, UsageError
from dsw_agent.profiling import command
from dsw_agent.profiling.ncu import plan as planning
from dsw_agent.profiling.ncu.plan import Range
from dsw_agent.profiling.options import Options
from support.tools import cli

pytestmark = [pytest.mark.needs("ncu"), pytest.mark.usefixtures("in_tmp_path")]


def plan(line, **options):
    return planning.make(command.find(shlex.split(line), os.environ), Options(**options))


@pytest.mark.parametrize(
    "flags",
    [
        "-f -o out -s 2 -c 30",
        "-fo out -s2 -c30",
        "-foout.ncu-rep --launch-skip=2 --launch-count 30",
        "--force --exp out.ncu-repz --launch-skip 2 --launch-co=30 --",
        "--nvtx --export=out --force-overwrite --details-all -s 2 --set full -c 30 --kill yes",
        "-s 2 @flags",
    ],
)
def test_every_spelling_means_the_same(flags, tmp_path):
    Path("flags").write_text("-f -o\nout   -c 30\n")
    made = plan(f"ncu {flags} echo -o other -c 1 @flags")
    assert (made.folder, made.names.force, made.wanted) == (
        tmp_path / "out.run",
        True,
        Range(2, 30),
    )
    assert made.line.job == ["echo", "-o", "other", "-c", "1", "@flags"]


def test_the_call_keeps_the_users_words_and_redirects_only_the_output(tmp_path):
    line = "env -u X A='b c' ncu -k 'regex:a|b c' --section A --section B -c 3 -o 9%%_%q{A} true ''"
    out = f"{tmp_path}/9%_b c.run/segment-001"
    assert plan(line).call(1, Range(0, 3)) == [
        *("env", "-u", "X", "A=b c", "ncu", "--kernel-name=regex:a|b c"),
        *("--section=A", "--section=B", "--launch-count=3"),
        *(f"--export={out.replace('%', '%%')}.ncu-rep", f"--log-file={out}.log", "true", ""),
    ]


def test_a_line_with_no_output_still_prints_its_results_and_gets_a_new_folder(tmp_path):
    (tmp_path / "profile1").mkdir()
    made = plan("ncu true")
    assert made.folder == tmp_path / "profile2.run"
    assert "--page=details" in made.call(1, made.wanted)
    assert "--page=details" not in plan("ncu --page raw true").call(1, made.wanted)


def test_ncus_config_file_counts_and_the_line_beats_it():
    config = Path("config.ncu-cfg")
    config.write_text("[Launch-and-attach, import]\n-c = 7\n -s = 1\n--nvtx\n[Import]\n-c = 2\n")
    assert plan("ncu -s 4 true", relaunch=True).wanted == Range(4, 7)
    assert plan("ncu --config-file off true", relaunch=True).wanted == Range(0, None)
    config.write_text("[Launch-and-attach]\n--filter-mode = per-gpu\n")
    with pytest.raises(UsageError, match="--filter-mode=per-gpu"):
        plan("ncu true", relaunch=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ncu --bogus true", "unrecognised option '--bogus'"),
        ("ncu --launch-sk 3 true", "ambiguous"),
        ("ncu --clock-control fast true", "'--clock-control' is invalid"),
        ("ncu --kill yes true", "launch count is zero"),
        ("ncu -c 0 true", "non-zero launch count"),
        ("ncu -c 1 -c 2 true", "more than once"),
        ("ncu -c -1 true", "--launch-count=-1 is not a whole number"),
        ("ncu -o -f true", "-o needs a value"),
        ("ncu --export= true", "--export is empty"),
        ("ncu --set full", "names no program"),
        ("ncu @absent true", "cannot read ncu's response file absent"),
        ("ncu @/dev/zero true", "response file /dev/zero is larger than 1 MB"),
        ("ncu @/bin/true true", "response file /bin/true is not a text file"),
        ("ncu -o %q{UNSET_NAME} true", "UNSET_NAME"),
        ("ncu -i a.ncu-rep", "--import profiles nothing"),
        ("ncu --list-sets", "--list-sets profiles nothing"),
        ("ncu --clock-control reset", "profiles nothing"),
        ("A=1 ncu --mode attach", "dsw-agent run -- env A=1 ncu --mode attach"),
        ("ncu --open-in-ui true", "--open-in-ui"),
    ],
)
def test_a_wrong_line_is_refused_with_its_cause(line, cause):
    with pytest.raises(UsageError) as refusal:
        plan(line)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    "flag",
    [
        "--replay-mode=application",
        "--replay-mode=range",
        "--filter-mode=per-launch-config",
        "--graph-profiling=graph",
        "--kernel-id=::gemm:2",
        "--communicator=tcp",
        "--kill=no",
    ],
)
def test_what_a_relaunch_cannot_do_is_refused_only_there(flag):
    assert flag in plan(f"ncu -c 1 {flag} true").call(1, Range(0, 1))
    with pytest.raises(UsageError, match=f"--relaunch .*{flag}"):
        plan(f"ncu -c 1 {flag} true", relaunch=True)


def test_a_relaunch_keeps_the_filters_and_its_call_passes_the_real_ncus_checks():
    kept = ["--import-source=yes", "--launch-skip-before-match=9", "--replay-mode=kernel"]
    made = plan(f"ncu {' '.join(kept)} -s 1 --kill 1 -o out true", relaunch=True)
    flags = made.call(2, Range(40, 8))[1:-3]
    assert flags == [*kept, "--launch-skip=40", "--launch-count=8", "--kill=yes"]
    made.ncu.check_flags(flags)


def test_the_job_is_looked_for_where_ncu_looks():
    with pytest.raises(AgentError) as refusal:
        plan("ncu app")
    assert refusal.value.code == "not_found"
    Path("app").touch(0o755)
    assert plan("ncu app").line.job == ["app"]


def test_options_that_do_not_suit_ncu_are_refused_by_name_and_spend_no_pause(agent, tmp_path):
    options = "--segment 1m", "--every 1m", "--name a", "--on-demand", "--trace-only", "--detach"
    for option in (*options, "--max-disk 1kB"):
        result = cli("profile", *option.split(), "--", "ncu", "-o", "out", "true")
        assert result.returncode == 125
        assert result.stderr.startswith(f"dsw-agent: {option.split()[0]} ")
    assert agent.amperf.calls("pause") == [] and not (tmp_path / "out.run").exists()


def test_the_line_that_is_offered_for_another_mode_runs_ncu_in_a_slot(bench, agent):
    refusal = bench.profile("-- A=1 ncu --mode=launch --export=o --log-file=log true")
    assert bench.follow(refusal.stderr).returncode == 0
    assert [start["slot"] for start in bench.starts] == ["1"]


def test_a_dry_run_prints_the_call_and_needs_no_daemon(tmp_path):
    result = cli(
        "profile", "--dry-run", "--relaunch", "--out", "o", "--", "ncu", "-fo", "x", "true"
    )
    out = tmp_path / "o/segment-001"
    assert result.stdout == f"ncu --export={out}.ncu-rep --log-file={out}.log true\n"
    assert result.returncode == 0 and not out.parent.exists()
