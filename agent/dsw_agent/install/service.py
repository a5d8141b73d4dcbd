"""What is to be run, and what every way of running it has in common."""

import abc
import math
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from dsw_agent.daemon import detach
from dsw_agent.daemon.config import Config
from dsw_agent.errors import AgentError

START_SECONDS = 60
PROGRAM = (sys.executable, "-m", "dsw_agent")


def stop_seconds(config: Config) -> int:
    """A margin for the holder and one for the status to settle, four calls, and some slack."""
    return math.ceil(2 * config.slots.margin + 4 * config.amperf.call_timeout + 10)


class Service(NamedTuple):
    config: Config
    config_path: Path

    @property
    def command(self) -> list[str]:
        """To be run in `/`, since `-m` imports from the working folder."""
        return [*PROGRAM, "serve", "--config", str(self.config_path)]

    @property
    def stop_seconds(self) -> int:
        return stop_seconds(self.config)


class Manager(abc.ABC):
    how: str  # completes "start the daemon ..."
    name = ""  # of a manager that has files

    def __init__(self, service: Service) -> None:
        self.service = service

    @property
    @abc.abstractmethod
    def log(self) -> str:
        """How to read the daemon's log."""

    @abc.abstractmethod
    def files(self) -> dict[Path, str]:
        """What has to be on disk before `start`."""

    @abc.abstractmethod
    def owns(self, pid: int) -> bool:
        """Whether this is the process that it manages."""

    @abc.abstractmethod
    def start(self) -> None:
        """Return once the daemon answers, or raise with the daemon's own message."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Stop what it started, if anything, and do not start it again."""

    @abc.abstractmethod
    def reread(self) -> None:
        """Tell it that the files have changed or are gone. This restarts nothing."""

    def check_reread(self) -> None:
        """Raise if `reread` could harm other programs. No step has been carried out yet."""
        return

    def call(self, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        line, patience = shlex.join(command), self.service.stop_seconds + START_SECONDS
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=patience,
            )
        except subprocess.TimeoutExpired:
            raise AgentError(f"`{line}` did not return within {patience}s.") from None
        if check and done.returncode:
            raise AgentError(f"`{line}` failed: {done.stdout.strip() or 'it gave no reason'}")
        return done

    def failure(self, log_text: str) -> AgentError:
        _, found, words = log_text.rpartition("dsw-agent: ")
        cause = words.strip() if found else f"see `{self.log}`."
        return AgentError(f"the daemon did not start: {cause}")


class Background(Manager):
    """No manager at all. Nothing restarts a daemon that dies."""

    how = "in the background"

    @property
    def log(self) -> str:
        return shlex.join(["tail", str(self.service.config.state_dir / "daemon.log")])

    def files(self) -> dict[Path, str]:
        return {}

    def owns(self, pid: int) -> bool:
        return True

    def start(self) -> None:
        try:
            detach.start(self.service.config, self.service.config_path)
        except AgentError as error:
            raise AgentError(f"the daemon did not start: {error}") from None

    def stop(self) -> None:
        pass

    def reread(self) -> None:
        pass
