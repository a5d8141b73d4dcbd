"""Clients and scrapers that are many, silent or wrong."""

import contextlib
import json
import resource
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsw_agent import protocol
from dsw_agent.daemon.api import requests
from dsw_agent.daemon.metrics import exporter
from dsw_agent.errors import AgentError
from support.tools import missing_tool, until


@pytest.fixture
def many_descriptors():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < 4096:
        missing_tool("`ulimit -Hn` is under 4096")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@pytest.mark.long
def test_a_thousand_clients_at_once_are_served_in_order(make_agent, many_descriptors):
    agent = make_agent(max_pause=600).start()
    first = agent.hold()
    peers = [agent.acquire(time=5) for _ in range(1000)]
    by_id = {peer.expect("queued")["id"]: peer for peer in peers}
    assert [waiter["id"] for waiter in agent.status()["queue"]] == sorted(by_id)
    first.close()
    for id_ in sorted(by_id):  # were any out of turn, it would hold up the one that is read here
        assert by_id[id_].expect("granted")["id"] == id_
        by_id[id_].send("release").expect("released")
    (gap,) = agent.settled()
    assert len(gap["slots"]) == agent.metric("slots_total", outcome="completed") == 1001


def test_a_connection_past_the_limit_is_refused_at_once(agent, many_descriptors):
    peers = [agent.connect() for _ in range(protocol.MAX_CONNECTIONS_PER_USER)]
    assert peers[-1].send("status").expect("status")
    assert agent.connect().expect("error")["code"] == "too_many"
    peers[0].close()
    until(lambda: "2048" not in str(agent.connect().send("status").receive().get("message")))


def test_a_client_that_does_not_read_holds_up_nobody(agent):
    deaf = agent.connect()
    deaf.socket.settimeout(1)
    with pytest.raises(TimeoutError):  # the daemon has stopped reading from it
        for _ in range(100_000):
            deaf.socket.sendall(b'{"op": "status"}\n' * 100)
    assert agent.hold()


def test_silent_scrapers_hold_up_nobody_and_past_the_limit_are_hung_up_on(agent, many_descriptors):
    host, port = agent.status()["metrics"].split(":")
    with contextlib.ExitStack() as stack:

        def scrapers(count):
            return [
                stack.enter_context(socket.create_connection((host, port), 60))
                for _ in range(count)
            ]

        for half_asked in scrapers(200)[::2]:
            half_asked.sendall(b"GET /metr")
        assert agent.metric("queue_length") == 0 and agent.hold()
        last = scrapers(exporter.MAX_SCRAPERS)[-1]
        with contextlib.suppress(ConnectionError):
            last.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            assert last.recv(1) == b""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"hello", "malformed"),
        (b"[1]", "Expected `object`"),
        (b"{}", "The operations are acquire"),
        (b'{"op": "dance"}', "The operations are acquire"),
        (b'{"op": "acquire", "tiem": 5}', "tiem"),
        (b'{"op": "acquire", "time": -5}', "$.time"),
        (b'{"op": "acquire", "time": true}', "$.time"),
        (b'{"op": "acquire", "time": 1e999}', "$.time"),
        (b'{"op": "acquire", "note": "\xff"}', "bad message"),
        (b'{"op": "acquire", "note": "' + b"x" * 1001 + b'"}', "1000"),
        (b'{"note": ' + b"[" * 30_000, "nests deeper than 16"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_message_is_refused_by_name(line, words):
    with pytest.raises(AgentError) as refusal:
        requests.parse(line)
    assert refusal.value.code == "bad_request" and words in str(refusal.value)


def test_a_bad_message_costs_a_holder_nothing_but_an_endless_line_ends_the_connection(agent):
    holder = agent.hold()
    holder.socket.sendall(b"\n\xff{\n")
    assert holder.expect("error")["code"] == "bad_request"
    assert holder.send("status").expect("status")["holders"]
    holder.socket.sendall(b"x" * (protocol.MAX_LINE_BYTES + 1))
    assert "65536 bytes" in holder.expect("error")["message"]
    assert agent.settled()


def test_an_idle_connection_is_dropped_but_a_quiet_holder_is_not(make_agent, tmp_path):
    shorten = "import dsw_agent.protocol as p; p.MAX_IDLE_SECONDS = 1"
    (tmp_path / "sitecustomize.py").write_text(shorten)
    agent = make_agent(environment={"PYTHONPATH": str(tmp_path)}).start()
    holder = agent.hold()
    for _ in range(2):
        assert agent.connect().expect("error")["code"] == "idle"
    assert holder.send("release").expect("released")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
MESSAGES = st.fixed_dictionaries(
    {"op": st.sampled_from(["acquire", "release", "reclaim", "cancel", "gaps"]) | VALUES},
    optional=dict.fromkeys(["time", "wait", "note", "id", "token", "since"], VALUES),
)


@given(st.binary() | MESSAGES.map(lambda message: json.dumps(message).encode()))
def test_any_line_is_either_a_request_or_a_clean_refusal(line):
    try:
        assert isinstance(requests.parse(line), requests.Request)
    except AgentError as error:
        assert error.code == "bad_request" and protocol.encode(protocol.error("", str(error)))


@given(
    st.builds(
        protocol.Request,
        time=st.none() | st.just("max") | st.floats(0.001, 1e9),
        wait=st.none() | st.floats(0, 1e9),
        linger=st.floats(0, 1e9),
        note=st.text('[]{}"\\\n\x00é', max_size=200) | st.text(),
        gpus=st.none() | st.lists(st.text(), min_size=1, max_size=8).map(tuple),
    )
)
def test_whatever_a_client_sends_arrives_unchanged(request):
    line = protocol.encode(protocol.acquire(request))
    parsed = requests.parse(line)
    assert line.count(b"\n") == 1
    assert {field: getattr(parsed, field) for field in request._fields} == request._asdict()
