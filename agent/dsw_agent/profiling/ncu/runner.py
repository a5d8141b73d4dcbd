"""The runner: the command inside the slot. It waits for ncu's end, whatever signals come.

`ncu` is a shell script that starts the real program and dies of the first signal. So signals go to
all of its processes, and the end of the script is not yet the end of ncu.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from dsw_agent import exit_codes
from dsw_agent.client import stopping
from dsw_agent.client.child import FORWARDED
from dsw_agent.host import environment
from dsw_agent.host.processes import Family, look_up
from dsw_agent.profiling import command, failures
from dsw_agent.profiling.ncu.handover import MAX_TEXT_CHARACTERS, Instructions, Summary, SummaryFile
from dsw_agent.profiling.ncu.log import Log
from dsw_agent.profiling.run_folder import make_private
from dsw_agent.text import say

_LOOK_SECONDS = 0.05
_TRIES = 3
_RETRY_SECONDS = 1
_DISK_SHARE = 0.9  # ncu still has to close its report
# For `stopping.interrupt`: SIGTERM comes after half of the first, SIGKILL just before the second.
_FULL_DISK_SECONDS = (10, 60)
_LEFTOVER_SECONDS = (2, 4)
_NCCL_WARNING = (
    "warning: ncu is profiling an NCCL kernel, and usually hangs there.\n"
    "If it does, press Ctrl-C. You then get a line that leaves these kernels out."
)


def command_for(instructions: Instructions, call: list[str]) -> list[str]:
    script = str(Path(__file__).with_name("__main__.py"))
    return [sys.executable, script, msgspec.json.encode(instructions).decode(), *call]


def main(instructions_json: str, call: list[str]) -> int:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _stops())
    instructions = msgspec.json.decode(instructions_json, type=Instructions)
    for descriptor in (instructions.summary_file, instructions.lock):
        os.set_inheritable(descriptor, False)  # they are not for the job
    found = command.find(call, environment.original())
    found.environment.update(instructions.environment)
    for tries_left in reversed(range(_TRIES)):
        start = _Start(instructions)
        summary = start.run(found, mask)
        failure = failures.explain(summary.errors)
        busy = failure and failure.kind == "busy" and not (summary.profiled or summary.killed)
        if not (busy and tries_left):
            break
        say("the GPU counters are busy. Starting ncu and the job again.")
        start.end_leftovers()
        start.listen(_RETRY_SECONDS)
        if summary.killed:
            break
    start.save()
    if instructions.relaunch or summary.killed:
        start.end_leftovers()
    return summary.exit_code or 0


def _stops() -> set[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return FORWARDED - {signal.SIGWINCH} - ({signal.SIGHUP} if under_nohup else set())


class _Start:
    """One start of ncu."""

    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._files = [Path(os.fsdecode(path)) for path in (instructions.log, instructions.report)]
        self._log = Log(self._files[0], os.fsdecode(instructions.echo or b"") or None)
        self._family, self._summary = Family(), Summary()
        self._may_warn_of_nccl = instructions.nccl_hangs
        self._command_line = os.getppid()

    def run(self, found: command.Command, mask: set[int]) -> Summary:
        for path in self._files:  # what a busy start has left
            path.unlink(missing_ok=True)
        self.save()
        began, process = time.monotonic(), self._spawn(found, mask)
        while process.poll() is None or (process.returncode < 0 and self._ncu_remains()):
            self.listen(_LOOK_SECONDS)
            if self._log.nccl_kernel and self._may_warn_of_nccl:
                self._may_warn_of_nccl = False
                say(_NCCL_WARNING)  # now, since a slot without a deadline would never end
            if self._is_over_max_disk():
                self._summary.interrupted_by = self._summary.interrupted_by or "max_disk"
                stopping.interrupt(self._family, *_FULL_DISK_SECONDS, self.listen)
        self.listen(0)
        summary = self._summary
        summary.exit_code = exit_codes.from_returncode(process.returncode)
        summary.seconds = time.monotonic() - began
        summary.startup_seconds = (self._log.began_profiling_at or began) - began
        summary.profiled = self._log.profiled
        summary.errors = self._log.errors[:MAX_TEXT_CHARACTERS]
        if self._instructions.nccl_hangs and self._log.nccl_kernel:
            summary.stuck_in = self._log.nccl_kernel[:MAX_TEXT_CHARACTERS]
        return summary

    def listen(self, seconds: float) -> None:
        while caught := signal.sigtimedwait(_stops(), seconds):
            seconds = 0
            # Any other sender has signalled the whole process group, or is the guard.
            if caught.si_pid == self._command_line:
                self._family.signal(caught.si_signo)
            if not self._is_guard(caught.si_pid):
                self._summary.interrupted_by = "user"
            self._summary.interrupted_by = self._summary.interrupted_by or "slot"
        self._log.catch_up()
        for path in self._files:  # ncu makes them with the job's umask
            make_private(path)

    def save(self) -> None:
        SummaryFile(self._instructions.summary_file).write(self._summary)

    def end_leftovers(self) -> None:
        """Workers of a killed job would keep GPU memory from the next one."""
        stopping.interrupt(self._family, *_LEFTOVER_SECONDS, time.sleep)

    def _spawn(self, found: command.Command, mask: set[int]) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [command.locate(found.words[0], found.environment), *found.words[1:]],
            env=found.environment | self._family.environment,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
        self._family.adopt(process.pid)
        return process

    def _is_guard(self, pid: int) -> bool:
        sender = look_up(pid)
        return bool(sender and sender.parent == self._command_line)

    def _ncu_remains(self) -> bool:
        return any(member.name in stopping.PROFILERS for member in self._family.members())

    def _is_over_max_disk(self) -> bool:
        used = 0
        for path in self._files:
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
        most = self._instructions.max_bytes
        return most is not None and used > _DISK_SHARE * most
