"""protocol.py's types are what really crosses the socket."""

import socketserver
import tempfile
import threading
import typing

import msgspec
import pytest

from dsw_agent import protocol
from dsw_agent.daemon.api import requests
from support import nvml
from support.tools import cli


@pytest.mark.parametrize("checked", typing.get_args(requests.Request))
def test_the_daemon_takes_exactly_the_fields_of_each_operations_type(checked):
    name = checked.__name__
    declared = protocol.Request if name == "Acquire" else getattr(protocol, f"{name}Op")
    assert set(checked.__struct_fields__) == set(typing.get_type_hints(declared)) - {"op"}


@pytest.mark.needs("gcc")
def test_every_answer_has_exactly_the_fields_of_its_type(make_agent, tmp_path):
    agent = make_agent(environment=nvml.stub_nvml(tmp_path, nvml.A100), max_pause=600).start()
    released = agent.hold(linger=100).send("release").expect("released")
    agent.hold(gpus=[nvml.uuid(0)])
    agent.acquire().expect("queued")
    status = agent.ask("status", calls=True)
    assert all(status[key] for key in ("holders", "queue", "lingering", "gpus", "calls"))
    planned = agent.ask("hold", seconds=60, starts_in=3600)
    held = agent.ask("hold", seconds=60)
    status_in_hold = agent.status()
    assert status_in_hold["monitor"]["hold"] and not status_in_hold["lingering"]
    for answer, kind in [
        (released, protocol.Released),
        (planned, protocol.Held),
        (held, protocol.Held),
        (status, protocol.Status),
        (status_in_hold, protocol.Status),
        (agent.ask("gaps"), protocol.Gaps),
        (agent.ask("reload"), protocol.Reloaded),
        (agent.ask("cancel", id=2), protocol.Cancelled),
        (agent.ask("cancel", id=99), protocol.Error),
    ]:
        assert msgspec.convert(answer, kind) == answer  # it drops the fields that a type lacks


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (["status"], {"event": "status", "version": "0.1.0", "holders": [], "queue": []}),
        (["doctor"], {"event": "status", "version": "0.1.0", "holders": [], "queue": []}),
        (["gaps"], {"event": "gaps", "since": 0, "until": 1, "problem": None, "gaps": []}),
        (["cancel", "1"], {"event": "cancelled", "id": 1, "held": True}),
        (["reload"], protocol.error("bad_request", "Invalid value 'reload' - at `$.op`.")),
        (["run", "true"], protocol.error("bad_request", "Object contains unknown field `gpus`.")),
    ],
)
def test_a_daemon_that_lacks_a_field_or_an_operation_is_called_too_old(words, answer, monkeypatch):
    class Old(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(protocol.encode(answer))

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socketserver.UnixStreamServer(f"{folder}/old.sock", Old) as server,
    ):
        monkeypatch.setenv("DSW_AGENT_SOCKET", server.server_address)
        threading.Thread(target=server.handle_request, daemon=True).start()
        done = cli(*words)
    assert done.returncode and "daemon is too old" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
