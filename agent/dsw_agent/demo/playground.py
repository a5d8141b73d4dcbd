"""The demo's own folder, config and processes. All are removed at the end."""

import contextlib
import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dsw_agent.client import stopping
from dsw_agent.client.connection import ask
from dsw_agent.demo import amperfd
from dsw_agent.errors import AgentError
from dsw_agent.host.processes import Family
from dsw_agent.protocol import Message

MAX_PAUSE_SECONDS = 8
COOLDOWN_SECONDS = 2
MARGIN_SECONDS = 2
_PATIENCE_SECONDS = 60
_PR_SET_PTRACER = 0x59616D61
_DSW_AGENT = (sys.executable, "-m", "dsw_agent")


class Playground:
    def __init__(self, folder: Path, family: Family) -> None:
        self._folder, self._family = folder, family

    def start(self, *words: str, user: str = "", quiet: bool = False) -> subprocess.Popen[bytes]:
        """Show a command as it would be typed, and start it."""
        variables = {"DSW_AGENT_USER": user} if user else {}
        typed = [*(f"{name}={value}" for name, value in variables.items()), "dsw-agent", *words]
        line = shlex.join(typed).replace(shlex.quote(sys.executable), "python")
        print(f"\n$ {line}", flush=True)
        return subprocess.Popen(
            [*_DSW_AGENT, *words],
            cwd=self._folder,
            env=os.environ | self._family.environment | variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if quiet else subprocess.STDOUT,
        )

    def start_python(self, *words: str) -> subprocess.Popen[bytes]:
        """A job that knows nothing of dsw-agent."""
        print(f"\n$ python {shlex.join(words)} &", flush=True)
        return subprocess.Popen(
            [sys.executable, *words],
            cwd=self._folder,
            env=os.environ | self._family.environment,
            stdin=subprocess.DEVNULL,
            preexec_fn=_let_the_demo_read_us,
        )

    def run(self, *words: str, user: str = "") -> None:
        self.finish(self.start(*words, user=user))

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        if exit_code := process.wait():
            raise AgentError(f"the demo's last command failed with exit code {exit_code}.")

    def output_of(self, *words: str) -> bytes:
        """Run a command without showing it."""
        return subprocess.run(
            [*_DSW_AGENT, *words],
            cwd=self._folder,
            env=os.environ | self._family.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        ).stdout

    def until(self, condition: Callable[[Message], object]) -> Message:
        """The first status that meets the condition."""
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while not condition(status := ask({"op": "status"})):
            if time.monotonic() > give_up_at:
                raise AgentError("the demo waited too long for its daemon.")
            time.sleep(0.02)
        return status

    def write(self, name: str, text: str) -> Path:
        (path := self._folder / name).write_text(text)
        return path


def _let_the_demo_read_us() -> None:
    """On Ubuntu and others, only a process's ancestors may read it, unless it names a reader."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)


@contextlib.contextmanager
def set_up() -> Iterator[Playground]:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    family = Family()
    # Not in TMPDIR, which can be longer than a socket's path may be.
    with tempfile.TemporaryDirectory(prefix="dsw-agent-demo-", dir="/tmp") as name:
        folder = Path(name)
        for variable in [key for key in os.environ if key.startswith("DSW_AGENT_")]:
            if not variable.startswith("DSW_AGENT_MARK_"):
                del os.environ[variable]
        os.environ.update(DSW_AGENT_SOCKET=f"{folder}/agent.sock", TMPDIR=name)
        for variable in ("XDG_RUNTIME_DIR", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
            os.environ[variable] = name
        playground = Playground(folder, family)
        try:
            _write_config(playground, folder)
            yield playground
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            stopping.interrupt(family, MARGIN_SECONDS, 5 * MARGIN_SECONDS, time.sleep)


def _write_config(playground: Playground, folder: Path) -> None:
    limits = [str(MAX_PAUSE_SECONDS), str(COOLDOWN_SECONDS)]
    command = shlex.join([sys.executable, "-IS", amperfd.__file__, f"{folder}/pause", *limits])
    simulator = playground.write("simulated-amperfd", f'#!/bin/sh\nexec {command} "$@"\n')
    simulator.chmod(0o700)
    amperf = {
        "path": simulator.name,
        "pause": "always",
        "max_pause": MAX_PAUSE_SECONDS,
        "cooldown": COOLDOWN_SECONDS,
    }
    config = {
        "state_dir": "state",
        "metrics": {"listen": "127.0.0.1:0"},
        "amperf": amperf,
        "slots": {"margin": MARGIN_SECONDS},
    }
    playground.write("demo.yaml", json.dumps(config))
