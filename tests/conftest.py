import contextlib
import os
import shutil
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("prefix.comparison", "support")

from support import nsight  # noqa: E402
from support.agent import Agent  # noqa: E402
from support.tools import missing_tool  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under `nohup` or a script's `&`, every command that a test starts would ignore these too.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

if current := nsight.find(nsight.CURRENT):
    current.put_on_path(pytest.MonkeyPatch())
if old := nsight.find("2025.3.1"):
    os.environ.setdefault("DSW_TEST_OLD_NSYS", str(old.nsys))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for tool in marker.args:
            if not shutil.which(tool):
                missing_tool(f"{tool} is not on PATH")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path, tmp_path_factory):
    """No test can reach a real daemon, read a real config or write to the user's cache."""
    for name in list(os.environ):
        if name.startswith("DSW_AGENT_") or name in ("SUDO_USER", "NOTIFY_SOCKET"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DSW_AGENT_SOCKET", str(tmp_path / "no-daemon.sock"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def make_agent(monkeypatch):
    """Makes an `Agent` that is not started yet. Clients reach the last one made."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            agent = stack.enter_context(contextlib.closing(Agent(**options)))
            monkeypatch.setenv("DSW_AGENT_SOCKET", str(agent.socket))
            return agent

        yield make


@pytest.fixture
def agent(make_agent):
    """A running daemon that always pauses: 30 s at most, a 2 s margin, a 1 s cooldown."""
    return make_agent().start()
