"""The daemon, the config and the GPUs of this instance, looked up once for all checks."""

import os
from pathlib import Path
from typing import NamedTuple

from dsw_agent.client.connection import require_whole
from dsw_agent.daemon import config
from dsw_agent.daemon.config import Config, Loaded
from dsw_agent.errors import AgentError
from dsw_agent.host import gpus
from dsw_agent.host.amperf import Amperf
from dsw_agent.install import running


class Instance(NamedTuple):
    daemon: running.Daemon | None
    daemon_error: AgentError | None
    config: Config  # the defaults if the file is wrong
    config_path: Path | None
    config_sha256: str | None
    config_error: AgentError | None
    is_daemons_config: bool
    inventory: gpus.Inventory

    @property
    def amperf_path(self) -> Path:
        return Path(
            self.daemon.status["monitor"]["path"] if self.daemon else self.config.amperf.path
        )

    def own_amperf(self) -> Amperf | None:
        """amperfd, if we can call it as the daemon would."""
        as_daemon = not self.daemon or (self.daemon.pid and self.daemon.uid == os.geteuid())
        amperf = Amperf(self.amperf_path, self.config.amperf.call_timeout)
        return amperf if as_daemon and amperf.is_present() else None


def look_up() -> Instance:
    inventory = gpus.inventory()  # first, because it is slow
    daemon = daemon_error = config_error = None
    try:
        daemon = running.reach()
        require_whole(daemon.status)
    except AgentError as error:
        daemon, daemon_error = None, error
    daemons_path = _daemons_config(daemon) if daemon else None
    path = daemons_path or config.find(None)
    try:
        loaded = config.load_with_source(path)
    except AgentError as error:
        loaded, config_error = Loaded(Config(), path), error
    return Instance(
        daemon=daemon,
        daemon_error=daemon_error,
        config=loaded.config,
        config_path=path,
        config_sha256=loaded.sha256,
        config_error=config_error,
        is_daemons_config=daemons_path is not None,
        inventory=inventory,
    )


def _daemons_config(daemon: running.Daemon) -> Path | None:
    """The file that a reload would read, if this process can read the same one."""
    if not daemon.pid:  # another container has other files
        return None
    path = daemon.status["config"]["path"]
    if not path and daemon.uid == os.geteuid():
        path = config.default_path()
    return Path(path) if path and os.path.isfile(path) and os.access(path, os.R_OK) else None
