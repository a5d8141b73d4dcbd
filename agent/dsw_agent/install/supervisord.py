"""Runs the daemon under the supervisord of a DSW instance. The platform does not document it."""

import os
import re
import shlex
import time
from pathlib import Path

from dsw_agent.errors import AgentError
from dsw_agent.install import running
from dsw_agent.install.service import START_SECONDS, Manager

_CONTROL = ("/etc/dsw/runtime/bin/supervisorctl", "-c", "/etc/dsw/sys_configs/supervisor.conf")
_DROP_IN = Path("/etc/dsw/sys_configs/supervisor/conf.d/dsw-agent.conf")
# No path of the user's goes in the drop-in. A `%` in one, or a log whose folder has gone, would
# keep the platform's supervisord from starting.
_SCRIPT = Path("/etc/dsw-agent/start.sh")
_LOG = Path("/var/log/dsw-agent.log")
_NAME = "dsw-agent"


class Supervisord(Manager):
    how = "under DSW's supervisord"
    name = "supervisord"

    def is_here(self) -> bool:
        return os.access(_CONTROL[0], os.X_OK) and self._control("pid").isdecimal()

    @property
    def log(self) -> str:
        return f"tail {_LOG}"

    def files(self) -> dict[Path, str]:
        lines = [
            "; Written by `dsw-agent install`.",
            f"[program:{_NAME}]",
            f"command=/bin/sh {_SCRIPT}",
            "directory=/",
            "autorestart=true",
            "startretries=1000000",  # by default it gives up after three quick failures
            f"stopwaitsecs={self.service.stop_seconds}",
            "redirect_stderr=true",
            f"stdout_logfile={_LOG}",
            "stdout_logfile_maxbytes=10MB",
            "stdout_logfile_backups=1",
        ]
        script = f"# Written by `dsw-agent install`.\nexec {shlex.join(self.service.command)}\n"
        return {_SCRIPT: script, _DROP_IN: "\n".join(lines) + "\n"}

    def owns(self, pid: int) -> bool:
        return self._control("pid", _NAME) == str(pid)

    def start(self) -> None:
        offset = _LOG.stat().st_size if _LOG.exists() else 0
        # By name, or it would also restart whichever of the platform's programs have changed.
        if "added" not in (answer := self._control("update", _NAME)):
            raise AgentError(f"supervisord did not load {_DROP_IN}. It says: {answer}")
        give_up_at = time.monotonic() + START_SECONDS
        while not running.find(self.service.config.socket):
            said = _LOG.read_bytes()[offset:].decode(errors="replace") if _LOG.exists() else ""
            if re.search("^dsw-agent: ", said, re.MULTILINE) or time.monotonic() > give_up_at:
                self.stop()
                raise self.failure(_LOG.read_bytes()[offset:].decode(errors="replace"))
            time.sleep(0.05)

    def stop(self) -> None:
        if "no such process" not in self._control("stop", _NAME):
            self._control("remove", _NAME)

    def reread(self) -> None:
        self._control("reread")

    def _control(self, *words: str) -> str:
        """The last line, since an old supervisorctl prints warnings first."""
        return self.call(*_CONTROL, *words, check=False).stdout.strip().rpartition("\n")[2]
