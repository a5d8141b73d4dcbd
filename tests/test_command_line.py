"""What the commands say when they are used wrongly, and what `status` and `gaps` print."""

import csv
import io
import json
import subprocess

import pytest

from dsw_agent.cli import COMMANDS
from support.tools import DSW_AGENT, cli, until


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    result = cli(command, "--help")
    assert result.returncode == 0 and result.stdout.startswith(f"usage: dsw-agent {command}")


@pytest.mark.parametrize(
    ("line", "exit_code", "words"),
    [
        ("dance", 2, "'dance' is not a command"),
        ("run", 125, "give the command to run after `--`"),
        ("run --time 10:00 -- true", 125, "--time: '10:00' is not a duration"),
        ("run --time 0 -- true", 125, "--time: '0' is too short"),
        ("run --tiem 5 -- true", 125, "--tiem"),
        ("run --wait=-1 -- true", 125, "--wait: '-1' is not a duration"),
        (f"run --note {'x' * 1001} -- true", 125, "the most is 1000"),
        ("run -- true", 125, "dsw-agent serve --detach"),
        ("status", 1, "dsw-agent serve --detach"),
        ("cancel seven", 2, "'seven' is not an id"),
        ("gaps --json --csv", 2, "not allowed with"),
        ("gaps --since lately", 2, "--since: 'lately' is not a time"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_two_lines_at_most_that_name_it(line, exit_code, words):
    result = cli(*line.split())
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert words in result.stderr and len(result.stderr.splitlines()) <= 2


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("DSW_AGENT_TIME", "soon")
    assert "DSW_AGENT_TIME: 'soon' is not a duration" in cli("run", "--", "true").stderr


def test_cancelling_what_does_not_exist_fails(agent):
    result = cli("cancel", 99)
    assert result.returncode == 1 and "has the id 99" in result.stderr


def test_status_shows_the_holder_and_the_queue_with_estimates(make_agent):
    agent = make_agent(max_pause=600, margin=10, evict_after=60, cooldown=60).start()
    agent.hold(time=400, user="kernels", program="ncu")
    agent.acquire(time=100, user="serving").expect("queued")
    agent.acquire(time=300, user="training").expect("queued")
    status = json.loads(cli("status", "--json").stdout)
    assert [holder["user"] for holder in status["holders"]] == ["kernels"]
    first, second = (waiter["eta"] for waiter in status["queue"])
    assert 340 < first <= 400 and second - first == pytest.approx(100 + 60, abs=0.01)
    lines = [line.split()[:4] for line in cli("status").stdout.splitlines()]
    assert ["1", "running", "kernels", "ncu"] in lines and ["3", "number", "2", "training"] in lines


def test_gaps_agree_in_every_form_and_since_leaves_out_the_old(agent):
    cli("run", "--note", "a, b", "--", "sleep", "0.3")
    agent.settled()
    report = json.loads(cli("gaps", "--json").stdout)
    (gap,) = report["gaps"]
    expected_share = 1 - gap["seconds"] / (report["until"] - report["since"])
    assert report["monitored_share"] == pytest.approx(expected_share)
    (row,) = csv.DictReader(io.StringIO(cli("gaps", "--csv").stdout))
    assert (float(row["seconds"]), row["notes"]) == (round(gap["seconds"], 3), "a, b")
    assert "sleep: a, b" in cli("gaps").stdout
    assert agent.metric("window_idle_seconds_total") <= gap["seconds"] - 0.3
    until(lambda: "100.00% of the last 0.1s: 0 gaps" in cli("gaps", "--since", "0.1s").stdout)


def test_a_reader_that_goes_away_causes_no_traceback(agent):
    for command in ("status", "gaps"):
        result = subprocess.run(f"{DSW_AGENT} {command} | true", shell=True, capture_output=True)
        assert result.stderr == b""


def test_text_that_the_output_cannot_encode_is_escaped(agent, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    agent.hold(note="性能")
    for command in ("status", "gaps", "性能"):
        result = cli(command)
        assert "\\u6027\\u80fd" in result.stdout + result.stderr
        assert "Traceback" not in result.stderr


def test_output_that_cannot_be_written_is_a_failure(agent, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    line = f"{DSW_AGENT} status --json >/dev/full"
    result = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.endswith("No space left on device\n")
