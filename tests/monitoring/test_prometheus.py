"""A real Prometheus, with the example config, scraping two real daemons."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request

import psutil
import pytest
import yaml

from support.nvml import A100, stub_nvml
from support.tools import ROOT, until

pytestmark = [pytest.mark.long, pytest.mark.needs("prometheus", "gcc")]
GAP = "dsw_agent_monitoring_gap_seconds_total"


class Prometheus:
    def __init__(self, folder, agents):
        shutil.copytree(ROOT / "config/prometheus", folder)
        self._folder, config = folder, folder / "prometheus.yml"
        config.write_text(config.read_text().replace("interval: 15s", "interval: 500ms"))
        self.watch(agents)
        flags = [f"--config.file={config}", "--web.listen-address=127.0.0.1:0"]
        self._process = subprocess.Popen(["prometheus", *flags, f"--storage.tsdb.path={folder}/db"])
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def watch(self, agents):
        targets = [
            {"targets": [agent.status()["metrics"]], "labels": {"instance": name}}
            for name, agent in agents.items()
        ]
        (self._folder / "draft").write_text(yaml.safe_dump(targets))
        (self._folder / "draft").replace(self._folder / "targets.yml")

    def get(self, path, **parameters):
        sockets = psutil.Process(self._process.pid).net_connections
        [port] = until(lambda: {s.laddr.port for s in sockets() if s.status == "LISTEN"})
        url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with self._opener.open(url, timeout=60) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, error.read()  # it is starting
            return {"result": []}

    def values(self, query, label="instance"):
        rows = self.get("query", query=query)["result"]
        return {row["metric"].get(label): float(row["value"][1]) for row in rows}

    def catch_up(self, count):
        """Wait until this many daemons have been scraped afresh."""
        fresh = f"timestamp(dsw_agent_build_info) > {time.time()}"
        until(lambda: len(self.values(fresh)) == count)

    def close(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def start_prometheus(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**agents):
            server = Prometheus(tmp_path / "prometheus", agents)
            stack.callback(server.close)
            server.catch_up(len(agents))
            return server

        yield start


def test_the_gap_counter_agrees_with_amperfs_own_record_across_a_restart(
    make_agent, start_prometheus
):
    agent = make_agent(poll=0.3, margin=5).start()
    prometheus = start_prometheus(a=agent)
    for then_restart in (True, False):
        holder = agent.hold(time=2)
        holder.expect("stop")
        holder.close()
        agent.settled()
        if then_restart:
            agent.kill()
            prometheus.watch({"a": agent.start()})
    until(lambda: not agent.status()["monitor"]["cooldown"])
    agent.amperf.by_hand("--pause", "-t", 30)
    until(lambda: agent.metric("monitoring_gap_current_seconds") > 2)
    agent.amperf.by_hand("--resume")
    gaps = agent.settled()
    prometheus.catch_up(1)

    counted, pauses = prometheus.values(GAP, "cause"), agent.amperf.pauses
    assert [pause["by"] for pause in pauses] == ["agent", "agent", "someone"]
    lengths = [pause["ended"] - pause["started"] for pause in pauses]
    print(f"Prometheus: {counted}. AMPerf: {lengths}.")
    # The agent cannot know when inside a call the pause began or ended, so it counts the calls
    # too. They lie between the status call before the pause and the one after the resume.
    polls = [call["at"] for call in agent.amperf.calls("status")]
    before = [max(at for at in polls if at < pause["started"]) for pause in pauses]
    after = [min(at for at in polls if at > pause["ended"]) for pause in pauses]
    assert sum(lengths[:2]) <= counted["agent"] <= sum(after[:2]) - sum(before[:2])
    # Someone else's pause is seen by a poll, and so is its end.
    seen = [at for at in polls if pauses[2]["started"] < at < pauses[2]["ended"]]
    assert seen[-1] - seen[1] <= counted["external"] <= time.time() - pauses[2]["started"]
    assert counted["overrun"] == 0

    on_record = sum(gap["ended"] - gap["started"] for gap in gaps)
    assert sum(counted.values()) == pytest.approx(on_record, abs=0.01)
    assert set(prometheus.values(f"resets({GAP}[10m])", "cause").values()) == {0}


def test_every_query_of_the_dashboard_and_the_rules_answers_for_both_daemons(
    make_agent, start_prometheus, tmp_path
):
    options = {"environment": stub_nvml(tmp_path, A100), "max_pause": 300, "max_gap_per_hour": 900}
    agents = {name: make_agent(**options).start() for name in ("a", "b")}
    until(lambda: all(agent.status()["gpus"] for agent in agents.values()))
    prometheus = start_prometheus(**agents)
    for agent in agents.values():  # one slot has ended, one is held, and one waits in a hold
        agent.hold().close()
        agent.hold()
        agent.acquire().expect("queued")
        assert agent.ask("hold", seconds=600)["event"] == "held"
        assert agent.ask("hold", seconds=600, starts_in=3600)["event"] == "held"
        until(lambda agent=agent: "gpu_power_watts{" in agent.scrape())
    prometheus.catch_up(2)

    dashboard = json.loads((ROOT / "config/grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [annotation["expr"] for annotation in dashboard["annotations"]["list"]]
    for query in queries:
        for chosen, expected in ((".+", {"a", "b"}), ("b", {"b"})):
            known = {"instance": chosen, "__range": "1h", "__range_s": "3600"}
            known["__rate_interval"] = "1m"
            values = prometheus.values(re.sub(r"\$(\w+)", lambda m, k=known: k[m[1]], query))
            assert set(values) == expected, query
            assert all(0 <= value < math.inf for value in values.values()), query
    variable = dashboard["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == ["a", "b"]

    until(lambda: len(prometheus.values("instance:dsw_agent_known_gap:present")) == 2)
    for span in ("1h", "1d"):
        shares = prometheus.values(f"instance:dsw_agent_monitored:ratio_rate{span}")
        assert [0.8 < shares[name] < 1 for name in agents] == [True, True]
    assert prometheus.values("ALERTS") == {}
    agents["b"].kill()
    assert until(lambda: prometheus.values('ALERTS{alertname="DswAgentDown"}')) == {"b": 1}
