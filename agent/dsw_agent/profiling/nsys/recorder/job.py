"""The job, started through `nsys launch` and a wrapper script.

nsys takes the job's umask and streams, and can report exit code 0 for a job that is still running.
So it launches a few lines of bash instead. They give the job its own umask and streams, report its
pid and exit code, and then wait, which keeps the session open until the last segment is written.
"""

import contextlib
import ctypes
import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping

from dsw_agent import exit_codes
from dsw_agent.client.connection import readable
from dsw_agent.errors import AgentError
from dsw_agent.host.nsys.call import Call, one_line
from dsw_agent.host.processes import Family, Process, children, look_up
from dsw_agent.profiling import command
from dsw_agent.profiling.nsys.binary import is_complaint
from dsw_agent.profiling.nsys.handover import Handover
from dsw_agent.profiling.on_demand import registry

# It uses no variables, which could replace the job's. The job begins only on the recorder's answer,
# so a launch that was given up can be tried again without running the job twice.
_WRAPPER = """\
trap : HUP INT QUIT TERM USR1 USR2 PIPE
(echo "$$ $BASHPID" >&{link}; read -u {link} _ || exit
 umask {umask:o}; export {variables}
 exec -- "$@" <&{stdin} >&{stdout} 2>&{stderr} {link}>&- {close})
set -- $?
exec {close}
echo $1 >&{link}
while read -u {link} || (($? > 128)); do :; done
exit $1"""
# A `launch` that makes the session must block signals, for its helper. bash cannot undo that.
_UNBLOCK = """\
import os, sys, _signal as s
for number in s.SIGPIPE, s.SIGXFSZ: s.signal(number, s.SIG_DFL)
given = open("/proc/self/environ", "rb").read().split(b"\\0")  # Python may have added a locale
s.pthread_sigmask(s.SIG_SETMASK, [])
os.execve(sys.argv[1], sys.argv[1:], dict(each.split(b"=", 1) for each in given if b"=" in each))"""

_LAUNCH_SECONDS = 120
_EXIT_SECONDS = 30
_SCAN_SECONDS = 0.2
_SET_CHILD_SUBREAPER = 36


class Job:
    """Once launched, a thread of its own follows it. Any thread may read it and signal it."""

    def __init__(self, handover: Handover) -> None:
        self.wrapper = 0  # its pid, which is also the job's process group
        self.ended = threading.Event()
        self.exit_code: int | None = None  # of its main process
        self.started_at = self.exited_at = self.ended_at = 0.0  # in Unix time
        self._plan = plan = handover.plan
        self._streams = handover.stdin, handover.output.stdout, handover.output.stderr
        self._inherited = handover.inherited
        self._family = Family()
        address = {registry.RUN_VARIABLE: registry.address(handover.name)}
        self._variables = {**self._family.environment, **plan.variables, **address}
        self._link: socket.socket | None = None
        self._launch: Call | None = None
        self._pid = 0
        self._pending: list[int] = []

    @property
    def launched(self) -> bool:
        return bool(self._pid)

    @property
    def interrupted(self) -> int:
        """The signal that came before there was a job to take it, or 0."""
        return 0 if self.launched else next(iter(self._pending), 0)

    @property
    def wrapper_is_gone(self) -> bool:
        return look_up(self.wrapper) is None

    def members(self) -> list[Process]:
        return self._family.members()

    def launch(self, words: list[str], environment: Mapping[str, str], makes_session: bool) -> str:
        """Returns what `nsys launch` has printed."""
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        link, theirs = socket.socketpair()
        stdin, stdout, stderr = self._streams
        script = _WRAPPER.format(
            link=theirs.fileno(),
            umask=self._plan.umask,
            variables=shlex.join(f"{name}={value}" for name, value in self._variables.items()),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            close=" ".join(f"{descriptor}>&-" for descriptor in set(self._streams)),
        )
        unblock = [sys.executable, "-I", "-S", "-c", _UNBLOCK] * makes_session
        # With -p, bash reads no startup file and hands exported functions on untouched.
        bash = [command.locate("bash", {}), "--norc", "-p", "-c", script, "dsw-agent"]
        words = [*words, *unblock, *bash, *self._plan.job]
        passed = (theirs.fileno(), *self._streams, *self._inherited)
        until = time.monotonic() + _LAUNCH_SECONDS
        with theirs:
            call = Call(words, environment, shielded=makes_session, pass_fds=passed)
            while not readable([link.fileno()], time.monotonic() + 0.05):
                if not call.is_running() or time.monotonic() > until:
                    call.kill()
                    link.close()
                    # Its flags were checked, so an early end in other words is worth another try.
                    hopeless = is_complaint(call.output) or time.monotonic() > until
                    message = f"nsys did not start the job: {one_line(call.output)}."
                    raise AgentError(message, "failed" if hopeless else "nsys_crashed")
        self.wrapper, pid = map(int, link.recv(4096).split())
        self._family.adopt(pid)
        self._link, self._launch, self.started_at, self._pid = link, call, time.time(), pid
        with contextlib.suppress(OSError):
            link.send(b"go\n")
        for descriptor in (stdin, *self._inherited):
            os.close(descriptor)  # the recorder must not keep the terminal
        threading.Thread(target=self._follow, args=(link,), daemon=True).start()
        self._deliver()
        return call.output

    def signal(self, number: int, whole_group: bool = False) -> None:
        self._pending.append(number)
        if self.launched:
            self._deliver(whole_group)

    def launch_is_writing(self) -> bool:
        """Without the wrapper, the session ends with the job and `launch` writes the report."""
        unheld = self.ended.is_set() and (self._link is None or self.wrapper_is_gone)
        return bool(unheld and self._launch and self._launch.is_running())

    def dismiss_wrapper(self) -> None:
        """Only after the job has ended."""
        if self._link:
            self._link.close()
            self._link = None

    def finish(self) -> int:
        """Let the session end, and return the job's exit code."""
        assert self._launch
        self.dismiss_wrapper()
        self._launch.result(_EXIT_SECONDS)
        # A wrapper that said nothing was killed, along with the job's group.
        return exit_codes.for_signal(signal.SIGKILL) if self.exit_code is None else self.exit_code

    def _follow(self, link: socket.socket) -> None:
        """As for nsys, a job lasts while any of its processes does, unless --wait=primary."""
        while not readable([link.fileno()], time.monotonic() + _SCAN_SECONDS):
            _reap_orphans()
        with contextlib.suppress(OSError, ValueError):
            self.exited_at, self.exit_code = time.time(), int(link.recv(4096))
        while look_up(self._pid) or (self._plan.waits_for_all and self.members()):
            time.sleep(_SCAN_SECONDS)
            _reap_orphans()
        self.ended_at = time.time()
        self.ended.set()
        while True:
            _reap_orphans()
            time.sleep(_SCAN_SECONDS / 4)

    def _deliver(self, whole_group: bool = False) -> None:
        with contextlib.suppress(IndexError):
            while (number := self._pending.pop(0)) and not self.ended.is_set():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if self.exit_code is not None:
                        self._family.signal(number)  # what is left may have groups of its own
                    elif number in (signal.SIGUSR1, signal.SIGUSR2) and not whole_group:
                        os.kill(self._pid, number)  # a worker with no handler would die of it
                    else:
                        os.killpg(self.wrapper, number)


def _reap_orphans() -> None:
    """`nsys stop` waits half a minute for a dead process that nobody has reaped, and many
    containers have no init. So this process adopts them. Its own calls share its session."""
    with contextlib.suppress(OSError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            for pid in children(os.getpid()):
                if os.getsid(pid) != os.getsid(0):
                    os.waitpid(pid, os.WNOHANG)
