import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.lab import lab  # noqa: F401
from support.tools import missing_tool, until

TRAIN = Path(__file__).with_name("train.py")


class Jobs:
    """Starts train.py in the lab, which ends all of its processes afterwards."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *words, gpus=(), prefix=(), **environment):
        """With `gpus`, it has their device files open, in a /dev of its own."""
        command = [*prefix, sys.executable, TRAIN, *words]
        if gpus:
            devices = [f"/dev/nvidia{number}" for number in gpus]
            unshare = ["unshare", "--map-root-user", "--mount"]
            if subprocess.run([*unshare, "true"], capture_output=True).returncode:
                missing_tool("this user may not mount in a namespace of its own")
            script = f'mount -t tmpfs none /dev && touch {" ".join(devices)} && exec "$@"'
            command = [*unshare, "sh", "-c", script, "sh", *command, *devices]
        before = self.ready()
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        self.started.append(subprocess.Popen(command, env=environment, cwd=self.folder))
        until(lambda: self.ready() > before)
        return self.started[-1]

    def ready(self):
        return len(list(self.folder.glob("ready.*")))

    def begin_stall(self, rank=0):
        os.mkfifo(self.folder / f"stall.{rank}")

    def end_stall(self, rank=0):
        (self.folder / f"stall.{rank}").write_text("x")

    def end(self):
        (self.folder / "end").touch()
        return [job.wait(60) for job in self.started]


@pytest.fixture
def jobs(lab):  # noqa: F811
    jobs = Jobs(lab.path)
    yield jobs
    for job in jobs.started:
        job.kill()
        job.wait()
