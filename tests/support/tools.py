"""The real programs that tests run, and waiting for them without fixed sleeps."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
DSW_AGENT = str(Path(sys.executable).with_name("dsw-agent"))


def missing_tool(reason):
    """Skip the test, except where every tool is meant to be installed."""
    if os.environ.get("DSW_TEST_REQUIRE_TOOLS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def cli(*words, timeout=120, **options):
    """Run the installed command to its end."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    command = [DSW_AGENT, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def until(condition, timeout=60):
    """Return the first true value of `condition()`. The timeout only catches a hang."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
