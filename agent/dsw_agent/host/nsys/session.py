"""The driver of an nsys session, in every version.

A session has a *helper*, `nsys --start-agent`, which holds the counters and writes the report. It
leaves the process tree, and it dies of SIGINT or SIGTERM without saving anything.

Only `nsys stop` ends a collection safely: `cancel` leaves it on, and `shutdown` signals the job.
`nsys sessions list` is never killed, since that could leave nsys's table locked.
"""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dsw_agent.host import processes
from dsw_agent.host.nsys.call import PATIENCE_SECONDS, Call
from dsw_agent.host.processes import Process, Setting

LIST = ("sessions", "list")  # the arguments that print the table
MARK = "DSW_AGENT_SESSION"  # in the helper's environment, since a user's name may not be unique
COUNTERS_CLOSE_SECONDS = 0.15  # after nsys says that collection has ended

_UNKNOWN, _GONE = "Unknown", "Gone"
_BEFORE_LAUNCH = ("Idle", "Configured")
_IDLE = (*_BEFORE_LAUNCH, "Launched", "ConfiguredLaunched", _GONE)
_FINISHING = ("Generation", "Shutdown")
_WRITING = ("Generation", "RangeGeneration", "RangeImportation")
_ROW = r"(?m)^ *(\d+) +\S+ +(\w+) +\d+ (.*?) *$"  # ID TIME STATE LAUNCH NAME
_STOP_RETRY_SECONDS = 0.25


class Row(NamedTuple):
    id: str  # two digits, then the helper's pid
    state: str
    name: str


class Session:
    """nsys is asked in the background, so that a call that hangs delays nothing: keep refreshing.

    `setting` is how its owner runs nsys. `name` may be the session's id.
    """

    def __init__(self, name: str, setting: Setting, helper: Process | None = None) -> None:
        self.name, self.setting, self.helper = name, setting, helper
        self.state = _UNKNOWN
        self.stopping: Call | None = None  # the last `nsys stop`
        self._id = name.replace("%", "%%")
        self._listing: Call | None = None
        self._listing_is_stale = self._stop_is_open = False
        self._listed_at = self._stopped_at = -math.inf

    @property
    def may_collect(self) -> bool:
        """It collects, or can begin to by itself: at a launch, after a delay or at a range."""
        return self.state not in (*_IDLE, *_FINISHING)

    @property
    def is_active(self) -> bool:
        return self.may_collect and self.state != _UNKNOWN

    @property
    def is_writing(self) -> bool:
        return self.state in _WRITING

    @property
    def is_done(self) -> bool:
        """It does nothing until the next `nsys start`."""
        return self.state in _IDLE and not self.is_stopping

    @property
    def is_stopping(self) -> bool:
        return bool(self.stopping and self.stopping.is_running())

    @property
    def has_helper(self) -> bool:
        return bool(self.helper and processes.is_running(self.helper))

    @property
    def has_no_job(self) -> bool:
        """`nsys profile` passes through such a state just before it collects."""
        return self.state in _BEFORE_LAUNCH

    @property
    def awaits_events(self) -> bool:
        """`nsys stop` prints nothing until the job has handed over all its events."""
        return bool(self.stopping and self.stopping.is_running() and not self.stopping.output)

    def start(self, arguments: Sequence[str]) -> tuple[bool, str]:
        """Whether this `nsys start` succeeded, and what it printed."""
        started, output = self._call(arguments).result(PATIENCE_SECONDS)
        self.forget_state()
        self.stopping, self._stop_is_open = None, False
        self.state = "Started" if started else _UNKNOWN
        return started, output

    def stop(self) -> None:
        """Keep calling this: nsys refuses to stop while it writes a capture range."""
        may_retry = time.monotonic() > self._stopped_at + _STOP_RETRY_SECONDS
        if self.is_active and may_retry and not self._stop_is_open:
            with contextlib.suppress(OSError):
                self.stopping = self._call(["stop", f"--session={self._id}"])
                self._stopped_at, self._stop_is_open = time.monotonic(), True

    def kill(self) -> None:
        """The last resort. It frees the counters and loses the report; the job survives."""
        known = filter(processes.is_running, [self.helper] if self.helper else [])
        processes.send([*known, *self.helpers()], signal.SIGKILL)
        if self.stopping:
            self.stopping.kill()
        self.forget_state()
        self.state = _GONE

    def close(self) -> None:
        """Leave no process of the session behind."""
        self.kill()
        if self._listing:
            self._listing.result(PATIENCE_SECONDS)

    def refresh(self, every_seconds: float) -> None:
        if self._stop_is_open and not self.is_stopping:
            self._stop_is_open = False
            self.forget_state()  # only a later look can tell whether it was refused
        if self._listing and not self._listing.is_running():
            if not self._listing_is_stale:
                self._read(self._listing)
            self._listing = None
        if self.helper and not self.has_helper:
            self.state = _GONE
        is_due = time.monotonic() - self._listed_at >= every_seconds
        if is_due and not (self._listing or self.state == _GONE):
            with contextlib.suppress(OSError):
                self._listing, self._listing_is_stale = self._call(LIST), False

    def look(self, patience: float = 10) -> str:
        """Wait for the state as it is now."""
        self.forget_state()
        until = time.monotonic() + patience
        while self.state == _UNKNOWN and time.monotonic() < until:
            self.refresh(0)
            time.sleep(0.005)
        return self.state

    def forget_state(self) -> None:
        self.state, self._listing_is_stale, self._listed_at = _UNKNOWN, True, -math.inf

    def helpers(self) -> list[Process]:
        """A session is known by its name within a TMPDIR. After a crash it can have several."""
        found = []
        for pid in processes.named("nsys", processes.pids()):
            is_named = helper_session(processes.arguments(pid)) == self.name
            if is_named and (theirs := processes.setting(pid)):
                ours = self.setting.environment
                if all(theirs.environment.get(key) == ours.get(key) for key in ("TMPDIR", MARK)):
                    found.append(processes.look_up(pid))
        return list(filter(None, found))

    def _read(self, listing: Call) -> None:
        self._listed_at = time.monotonic()
        rows = [row for row in parse(listing.output) if self.name in (row.name, row.id)]
        # Old versions also list the sessions of other TMPDIRs.
        rows.sort(key=lambda row: not (self.helper and row.id[2:] == str(self.helper.pid)))
        if rows:
            self._id, self.state, self.name = rows[0]
        elif listing.succeeded:
            self.state = _UNKNOWN if self.helper else _GONE

    def _call(self, arguments: Sequence[str]) -> Call:
        setting = self.setting
        other_user = {"user": setting.uid, "group": setting.gid, "extra_groups": []}
        return Call(
            [setting.program, *arguments],
            setting.environment,
            shielded=True,
            cwd=setting.folder if os.path.isdir(setting.folder) else "/",
            **{} if setting.uid == os.getuid() else other_user,
        )


def parse(table: str) -> list[Row]:
    """Reads what `nsys sessions list` prints. Only new versions can print JSON."""
    return [Row(*row) for row in re.findall(_ROW, table)]


def is_helper(process: Process) -> bool:
    return process.name == "nsys" and helper_session(processes.arguments(process.pid)) is not None


def find_importer(helpers: Sequence[Process]) -> Path | None:
    """The program that makes reports. A helper shows where it is, since the `nsys` on PATH is
    often a script."""
    running = filter(None, (processes.setting(helper.pid) for helper in helpers))
    homes = (Path(each.program).parent.parent for each in running)
    return next((path for home in homes for path in home.glob("*/QdstrmImporter")), None)


def helper_session(arguments: Sequence[str]) -> str | None:
    """The session's name if this is the command line of a helper, else None."""
    if "--start-agent" not in arguments[1:2]:
        return None
    return option(arguments, "--session-name") or ""


def option(arguments: Sequence[str], name: str) -> str | None:
    """The value of `NAME=VALUE` or `NAME VALUE`."""
    for word, following in zip(arguments, [*arguments[1:], None], strict=True):
        if word == name:
            return following
        if word.startswith(f"{name}="):
            return word.partition("=")[2]
    return None
