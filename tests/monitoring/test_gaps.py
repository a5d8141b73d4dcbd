"""What `dsw-agent gaps` tells the owner."""

import contextlib
import csv
import datetime
import io
import json
import os
import re

import pytest

from dsw_agent.daemon.ledger.usage import Usage
from dsw_agent.daemon.ledger.writing import Ledger
from support import nvml
from support.tools import cli, until


@pytest.mark.parametrize(
    ("since", "spans", "expected"),
    [
        pytest.param(0, [(101, 102, "a")], {"a": 100}, id="lingering"),
        pytest.param(0, [(101, 110, "a"), (130, 190, "b")], {"a": 30, "b": 70}, id="in turn"),
        pytest.param(0, [(101, 180, "a"), (120, 150, "b")], {"a": 100, "b": 30}, id="together"),
        pytest.param(0, [(101, 160, "a"), (120, 200, "a")], {"a": 100}, id="two slots of a user"),
        pytest.param(
            0, [(50, 900, "a"), (60, 120, "b")], {"a": 100, "b": 20}, id="longer than the gap"
        ),
        pytest.param(140, [(101, 110, "a"), (150, 190, "b")], {"a": 10, "b": 50}, id="cut"),
        pytest.param(0, [], {}, id="someone else's pause"),
    ],
)
def test_a_gap_from_100_to_200_counts_for_those_who_caused_it(since, spans, expected):
    usage = Usage(since)
    usage.add_gap(100, 200, spans)
    assert {total.user: total.seconds for total in usage.totals()} == expected


@pytest.mark.needs("gcc")
def test_holders_side_by_side_share_one_gap_and_leave_no_idle_time(make_agent, tmp_path):
    agent = make_agent(environment=nvml.stub_nvml(tmp_path, *nvml.EIGHT)).start()
    until(lambda: agent.status()["gpus"])
    first = agent.hold(user="training", gpus=[nvml.uuid(0), nvml.uuid(1)], note="训练")
    idle = agent.metric("window_idle_seconds_total")
    second = agent.hold(user="serving", gpus=[nvml.uuid(7)])
    assert agent.metric("slots_active") == 2
    first.send("release").expect("released")
    until(lambda: agent.gaps()[0]["gpu_utilization"])
    assert (agent.metric("slots_active"), agent.metric("window_idle_seconds_total")) == (1, idle)
    second.close()
    (gap,) = agent.settled()

    shown = cli("gaps", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert r"training on GPU 0,1: \u8bad\u7ec3" in shown and "serving on GPU 7\n" in shown
    assert set(re.findall(r"(?m)^\S+ +1  (\w+)$", shown)) == {"training", "serving"}
    (row,) = csv.DictReader(io.StringIO(cli("gaps", "--csv").stdout))
    assert row["gpus"] == f"{nvml.uuid(0)},{nvml.uuid(1)} | {nvml.uuid(7)}"
    assert row["gpu_utilization"] == "0.8"
    seconds = [user["seconds"] for user in json.loads(cli("gaps", "--json").stdout)["users"]]
    assert max(seconds) < gap["seconds"] < sum(seconds)


def test_a_record_that_retention_has_cut_says_so(make_agent):
    agent = make_agent(retention="1d")
    agent.state_dir.mkdir()
    with contextlib.closing(Ledger(agent.state_dir)) as ledger:
        ledger.checkpoint.created -= 30 * 86400
        ledger.refresh()
    agent.start()
    assert "not 7d ago: older records are deleted" in cli("gaps", "--since", "7d").stdout


def test_a_record_that_begins_later_than_asked_says_so_and_why(agent):
    shown = cli("gaps").stdout
    assert "not 1d ago: the ledger was created then" in shown and "Prometheus" in shown
    assert "record begins at" in cli("gaps", "--json").stderr
    assert "record begins" not in cli("gaps", "--since", "0.1s").stdout


def test_time_that_was_pruned_is_not_counted_as_monitored_under_a_longer_retention(agent):
    agent.hold().send("release").expect("released")
    (gap,) = agent.settled()
    agent.stop()
    agent.edit_config(retention="0.01s")
    agent.start()  # it prunes as it starts
    until(lambda: "pruned_until" in agent.ask("gaps"))
    agent.stop()
    agent.edit_config(retention="90d")
    agent.start()
    assert json.loads(cli("gaps", "--json").stdout)["since"] == gap["ended"]
    assert "older records are deleted" in cli("gaps").stdout


def test_since_takes_a_date_or_a_time(agent):
    agent.hold().send("release").expect("released")
    (gap,) = agent.settled()
    after = datetime.datetime.now()
    assert after.timestamp() > gap["ended"]

    def count(since):
        return len(json.loads(cli("gaps", "--json", "--since", since).stdout)["gaps"])

    eve = after - datetime.timedelta(1)
    assert [count(since) for since in ("yesterday", f"{eve:%Y%m%d}", "2h ago")] == [1, 1, 1]
    assert count(f"{after:%H:%M:%S.%f}") == 0
    refused = cli("gaps", "--since", "tomorrow")
    assert refused.returncode == 2 and "in the future" in refused.stderr
