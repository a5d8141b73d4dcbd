"""Runs the daemon as a systemd service: the project's unit, and a drop-in with the real paths."""

import os
import re
import time
from pathlib import Path

from dsw_agent.errors import AgentError
from dsw_agent.install.service import PROGRAM, Manager

_NAME = "dsw-agent.service"
_UNIT = Path("/etc/systemd/system", _NAME)
_DROP_IN = Path(f"{_UNIT}.d", "10-install.conf")
# Docker, containerd, CRI-O and Podman all put the container's id in the name.
_CONTAINER_SCOPE = re.compile(r"[0-9a-f]{64}\.scope")


class Systemd(Manager):
    how = "under systemd"
    name = "systemd"

    @staticmethod
    def is_here() -> bool:
        return os.path.isdir("/run/systemd/system")  # many images have systemctl, and no systemd

    @property
    def log(self) -> str:
        return "journalctl -u dsw-agent"

    def files(self) -> dict[Path, str]:
        socket = f"DSW_AGENT_SOCKET={self.service.config.socket}"
        writable = (_quote(f"-{folder}") for folder in self._folders())
        drop_in = [
            "# Written by `dsw-agent install`. Make changes with `systemctl edit dsw-agent`.",
            "[Service]",
            "ExecStart=",
            f"ExecStart={_line(*self.service.command)}",
            "ExecReload=",
            f"ExecReload={_line('/usr/bin/env', socket, *PROGRAM, 'reload')}",
            f"ReadWritePaths={' '.join(writable)}",
            f"TimeoutStopSec={self.service.stop_seconds}",
        ]
        unit = Path(__file__).with_name(_NAME).read_text()
        return {_UNIT: unit, _DROP_IN: "\n".join(drop_in) + "\n"}

    def owns(self, pid: int) -> bool:
        shown = self.call("systemctl", "show", "--property=MainPID", _NAME)
        return shown.stdout.strip() == f"MainPID={pid}"

    def start(self) -> None:
        for folder, mode in self._folders().items():
            folder.mkdir(mode, parents=True, exist_ok=True)  # else it cannot be made writable
        self.call("systemctl", "enable", "--no-reload", _NAME)
        since = f"--since=@{int(time.time())}"
        try:
            self.call("systemctl", "start", _NAME)  # it waits for the daemon's notice
        except AgentError as error:
            journal = self.call("journalctl", "-t", "dsw-agent", "-o", "cat", since, check=False)
            raise self.failure(f"dsw-agent: {error}\n{journal.stdout}") from None

    def stop(self) -> None:
        if _UNIT.exists():
            self.call("systemctl", "disable", "--no-reload", "--now", _NAME)

    def reread(self) -> None:
        if _DROP_IN.parent.is_dir() and not any(_DROP_IN.parent.iterdir()):
            _DROP_IN.parent.rmdir()
        self.call("systemctl", "daemon-reload")

    def check_reread(self) -> None:
        """runc tells systemd of a container's devices by their links in /dev/char.

        A reload sets the rights again from that list, so a device with no link is taken away.
        """
        if (links := _missing_gpu_links()) and self._may_run_containers():
            by_hand = "".join(f"\n  ln -s {device} {link}" for link, device in links.items())
            raise AgentError(
                "nothing was changed: this needs `systemctl daemon-reload`, which can take the "
                "GPUs from running containers, because /dev/char lacks NVIDIA's links.\n"
                "Make them, and then try again:\n"
                "  nvidia-ctk system create-dev-char-symlinks --create-all\n"
                f"Or, without nvidia-ctk:\n  mkdir -p /dev/char{by_hand}"
            )

    def _may_run_containers(self) -> bool:
        """With systemd's control groups, each container is a scope."""
        listed = self.call("systemctl", "list-units", "--type=scope", "--plain", check=False)
        return bool(listed.returncode or _CONTAINER_SCOPE.search(listed.stdout))

    def _folders(self) -> dict[Path, int]:
        config = self.service.config
        return {config.socket.parent: 0o755, config.state_dir: 0o700}


def _missing_gpu_links() -> dict[Path, Path]:
    """The device for each link."""
    devices = [*Path("/dev").glob("nvidia*"), *Path("/dev/nvidia-caps").glob("*")]
    numbers = {device: device.stat().st_rdev for device in devices if device.is_char_device()}
    links = {Path(f"/dev/char/{os.major(n)}:{os.minor(n)}"): path for path, n in numbers.items()}
    return {link: links[link] for link in sorted(links) if not link.exists()}


def _line(program: str, *arguments: str) -> str:
    """systemd expands variables in the arguments only."""
    return " ".join([_quote(program), *(_quote(word.replace("$", "$$")) for word in arguments)])


def _quote(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'
