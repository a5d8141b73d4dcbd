"""A real `dsw-agent run` whose command ends when the test says so."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil

from support.tools import gone, until

# On SIGINT it goes on, as a profiler does while it saves its report.
_COMMAND = """
import os, select, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.write(1, b"%d\\n" % os.getpid())
while not select.select([0], [], [], 0.1)[0]:
    pass  # in one long read, Python would miss a signal that came just before it
sys.exit(7)
"""


class HeldRun:
    def __init__(self, agent, *options):
        words = ["run", *options, "--", sys.executable, "-ISc", _COMMAND]
        # Ignored from birth, so that a command that should never have started lives to say so.
        usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self._popen = agent.spawn(*words, stdin=subprocess.PIPE)
        finally:
            signal.signal(signal.SIGINT, usual)
        self.client, self.command = psutil.Process(self._popen.pid), None
        self.guard = until(self.client.children)[0]  # put right below, if the command is quick

    def until_started(self):
        self.command = psutil.Process(int(self._popen.stdout.readline()))
        self.guard = next(c for c in self.client.children() if os.getsid(c.pid) == c.pid)
        # It sleeps only once it has told the guard. A quick command can be ready before that.
        until(lambda: self.client.status() == psutil.STATUS_SLEEPING)
        return self

    def until_interrupted(self):
        assert self._popen.stdout.readline() == "interrupted\n"

    def let_finish(self):
        self._popen.stdin.close()

    def result(self):
        """The exit code, and what the command has said that is not read yet."""
        self.let_finish()
        return self._popen.wait(60), self._popen.stdout.read()

    def close(self):
        for process in filter(None, (self.guard, self.command)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # psutil makes sure that the pid is still this process's


def freeze(process):
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED)


def kill(process):
    process.kill()
    until(lambda: gone(process))


def thaw(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
