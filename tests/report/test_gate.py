"""`--fail-if-slower`, and the forms of output that a build uses."""

import csv
import json

import pytest

from report.exports import Export, Phase, train
from support.tools import cli

FORMULA = "=cmd()"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    for name, steps, ms in (("old", 30, 10), ("same", 30, 10), ("slow", 30, 12), ("brief", 3, 20)):
        with Export(folder / f"{name}.sqlite") as export:
            train(export, steps, {FORMULA: Phase(ms, ("ampere_sgemm_128x64_tn",))}, seed=len(name))
    for name, seconds in (("flat", 2), ("longer", 3)):
        with Export(folder / f"{name}.sqlite", seconds=seconds) as export:
            export.kernels("k", 0, 10**9)
    return folder


def compare(folder, new, old, *options):
    return cli("report", f"{new}.sqlite", "--against", f"{old}.sqlite", *options, cwd=folder)


@pytest.mark.parametrize(
    ("new", "old", "percent", "code", "words"),
    [
        ("slow", "old", "10", 3, "% slower, and the limit is 10%"),
        ("slow", "old", "25%", 0, ""),
        ("same", "old", "0", 0, ""),
        ("old", "slow", "0", 0, ""),
        ("brief", "old", "10", 2, "three steps or more"),
        ("flat", "old", "10", 2, "both must have steps"),
        ("slow", "old", "nan", 2, "no percentage"),
    ],
)
def test_a_build_fails_if_it_is_slower_or_cannot_be_judged(folder, new, old, percent, code, words):
    done = compare(folder, new, old, "--fail-if-slower", percent)
    assert done.returncode == code and words in done.stderr


@pytest.mark.parametrize("option", ["--fail-if-slower=5", "--csv=comparison"])
def test_an_option_that_compares_needs_against(folder, option):
    done = cli("report", "old.sqlite", option, cwd=folder)
    assert done.returncode == 2 and "needs --against" in done.stderr


def test_a_failed_build_still_gets_its_json_and_its_page(folder, tmp_path):
    done = compare(
        folder, "slow", "old", "--fail-if-slower=5", "--json", "--html", tmp_path / "a.html"
    )
    assert done.returncode == 3 and json.loads(done.stdout)["comparison"]["steps"]["significant"]
    assert "The mean step is slower" in (tmp_path / "a.html").read_text()


def test_two_whole_jobs_without_steps_are_compared_by_their_length(folder):
    comparison = json.loads(compare(folder, "longer", "flat", "--json").stdout)["comparison"]
    assert (comparison["steps"], comparison["span"]["change_percent"]) == (None, 50)


def test_the_tables_of_steps_classes_and_changes(folder):
    def table(name):
        return list(
            csv.DictReader(compare(folder, "slow", "old", "--csv", name).stdout.splitlines())
        )

    steps = table("steps")
    assert [int(row["number"]) for row in steps] == list(range(29))
    for row in steps:
        assert int(row["compute_ns"]) + int(row["idle_ns"]) == int(row["duration_ns"])
    assert [(row["name"], row["precision"]) for row in table("kernel_classes")] == [
        ("matmul", "fp32")
    ]
    changes = {(row["table"], row["name"]): row["significant"] for row in table("comparison")}
    assert changes["steps", "step #"] == changes["ranges", f"'{FORMULA}"] == "true"
