"""A real daemon on a real socket, with the stand-in AMPerf, at compressed time."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.amperf import Amperf
from support.tools import DSW_AGENT, until

_SECTIONS = {
    "metrics": {"listen": "127.0.0.1:0"},
    "amperf": {
        "pause": "always",
        "max_pause": 30,
        "cooldown": 1,
        "call_timeout": 10,
        "poll": 15,
        "max_gap_per_hour": None,
    },
    "slots": {"margin": 2, "fair_share": 120, "evict_after": 6},
}


class Peer:
    """A client that speaks the protocol by hand, sharing no code with the product's."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(60)
        self._lines = self.socket.makefile("rb")

    def send(self, op, **fields):
        self.socket.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")
        return self

    def receive(self):
        line = self._lines.readline()
        return json.loads(line) if line else None

    def expect(self, event):
        """The next message, passing over news of the queue unless that is what is expected."""
        while (message := self.receive()) and message["event"] == "queued" != event:
            pass
        assert message and message["event"] == event, message
        return message

    def close(self):
        self._lines.close()
        self.socket.close()


class Agent:
    """Keywords are config keys without their section. `quirks` are settings of the stand-in."""

    def __init__(self, quirks=None, environment=None, **keys):
        # Short, since a socket's path may have 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="dsw-", dir="/tmp"))
        self.socket, self.state_dir = self.folder / "run/agent.sock", self.folder / "state"
        self.config, self.log = self.folder / "agent.yaml", self.folder / "daemon.log"
        self.environment = environment or {}
        self.process = None
        self._peers, self._children = [], []
        config = {
            name: {key: keys.pop(key, default) for key, default in section.items()}
            for name, section in _SECTIONS.items()
        }
        limits = {key: config["amperf"][key] for key in ("max_pause", "cooldown")}
        self.amperf = Amperf(self.folder / "amperf", **limits | (quirks or {}))
        config["amperf"]["path"] = str(self.amperf.path)
        self._settings = config | {"socket": str(self.socket), "state_dir": str(self.state_dir)}
        self.edit_config(**keys)

    def edit_config(self, **keys):
        for key, value in keys.items():
            name = next((name for name in _SECTIONS if key in _SECTIONS[name]), None)
            name = "slots" if key == "max_time" else name  # left out unless it is used
            (self._settings[name] if name else self._settings)[key] = value
        self.config.write_text(yaml.safe_dump(self._settings))

    def use_default_amperfd(self):
        """Which a machine that is no DSW instance lacks."""
        del self._settings["amperf"]["path"]
        self.edit_config()

    def start(self, prefix=()):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*prefix, DSW_AGENT, "serve", "--config", self.config],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | self.environment,
            )
        until(self.answers)
        return self

    def answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.status()
        except (FileNotFoundError, ConnectionError):
            return False

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def connect(self):
        self._peers.append(Peer(self.socket))
        return self._peers[-1]

    def acquire(self, **fields):
        return self.connect().send("acquire", **fields)

    def hold(self, **fields):
        """A peer that has been granted its slot. The message is its `grant`."""
        peer = self.acquire(**fields)
        peer.grant = peer.expect("granted")
        return peer

    def spawn(self, *words, **options):
        """Start a `dsw-agent` command, with pipes. It is killed at the end if it still runs."""
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        command = [DSW_AGENT, *map(str, words)]
        self._children.append(subprocess.Popen(command, text=True, **streams | options))
        return self._children[-1]

    def ask(self, op, **fields):
        peer = Peer(self.socket)
        try:
            return peer.send(op, **fields).receive()
        finally:
            peer.close()

    def status(self):
        return self.ask("status")

    def gaps(self):
        return self.ask("gaps")["gaps"]

    def settled(self):
        """Wait until no slot is held and no gap is open, and return the gaps."""
        until(lambda: not (s := self.status())["holders"] and "paused" not in s["monitor"]["state"])
        return self.gaps()

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.status()['metrics']}/metrics", timeout=60) as response:
            return response.read().decode()

    def metric(self, name, /, **labels):
        """The sum of the series of `dsw_agent_<name>` that have these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == f"dsw_agent_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)

    def close(self):
        self.amperf.let_go()
        for peer in self._peers:
            peer.close()
        for process in filter(None, [*self._children, self.process]):
            process.kill()
            process.wait()
        log = self.log.read_text() if self.log.exists() else ""
        print(log[-20_000:])  # pytest shows it if the test failed
        shutil.rmtree(self.folder, ignore_errors=True)
        assert "Traceback" not in log
