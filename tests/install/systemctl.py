"""A stand-in for systemctl and journalctl, which knows one unit.

It starts the unit's own ExecStart with the unit's capabilities, and waits for its notice.
"""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

UNITS, RUN = Path("/etc/systemd/system"), Path("/run/systemd")
LOADED, PID, JOURNAL, ENABLED = (RUN / name for name in ("loaded", "pid", "journal", "enabled"))


def main_pid():
    pid = PID.read_text() if PID.exists() else "0"
    return int(pid) if Path("/proc", pid).exists() else 0


def loaded_unit():
    pairs = (line.partition("=") for line in LOADED.read_text().splitlines())
    return {key: value for key, _, value in pairs}


def command_of(key):
    return shlex.split(loaded_unit()[key].replace("%%", "%").replace("$$", "$"))


def start():
    unit, command = loaded_unit(), command_of("ExecStart")
    kept = unit["CapabilityBoundingSet"].lower().replace("cap_", "+").split()
    limits = ["setpriv", "--no-new-privs", f"--bounding-set={','.join(['-all', *kept])}"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices, JOURNAL.open("w") as journal:
        notices.bind("\0notify")
        notices.settimeout(0.05)
        daemon = subprocess.Popen(
            [*limits, *command],
            env={"NOTIFY_SOCKET": "@notify"},
            cwd="/",
            umask=int(unit["UMask"], 8),
            stdout=journal,
            stderr=journal,
        )
        PID.write_text(str(daemon.pid))
        while daemon.poll() is None:
            try:
                if notices.recv(100) == b"READY=1":
                    return
            except TimeoutError:
                continue
    sys.exit("Job for dsw-agent.service failed.")


match sys.argv[1:]:
    case ["list-units", "--type=scope", "--plain"]:
        print("init.scope loaded active running", *(path.name for path in RUN.glob("*.scope")))
    case ["daemon-reload"]:
        with (RUN / "reloads").open("a") as reloads:
            reloads.write(".")
        files = [*UNITS.glob("dsw-agent.service"), *UNITS.glob("dsw-agent.service.d/*.conf")]
        LOADED.write_text("".join(file.read_text() for file in files))
    case ["show", "--property=MainPID", "dsw-agent.service"]:
        print(f"MainPID={main_pid()}")
    case ["enable", "--no-reload", "dsw-agent.service"]:
        ENABLED.touch()
    case ["start", "dsw-agent.service"]:
        start()
    case ["reload", "dsw-agent"]:
        sys.exit(subprocess.run(command_of("ExecReload"), env={}, cwd="/").returncode)
    case ["disable", "--no-reload", "--now", "dsw-agent.service"]:
        ENABLED.unlink(missing_ok=True)
        if pid := main_pid():
            os.kill(pid, signal.SIGTERM)
        while main_pid():
            time.sleep(0.02)
    case ["-t", "dsw-agent", *_]:
        print(JOURNAL.read_text())
    case words:
        sys.exit(f"the stand-in does not know {words}")
