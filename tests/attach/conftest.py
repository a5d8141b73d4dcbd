import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.lab import Profile, lab  # noqa: F401
from support.tools import DSW_AGENT, cli, missing_tool, until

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

    def start_other(self, *command):
        self.started.append(subprocess.Popen(command))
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


class Attach(Profile):
    """A `dsw-agent attach` that has been started, recording into `out`."""

    def __init__(self, lab, words, **options):  # noqa: F811
        super().__init__(lab, words, **options)
        self._seen = set()

    def descendants(self):
        """All that it has had at any call. They get no environment, so the lab cannot find them."""
        with contextlib.suppress(psutil.Error):
            self._seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if _is_alive(process)]

    def until_sampling(self, count):
        """Its py-spies, once this many have their sampling threads."""

        def spies():
            with contextlib.suppress(psutil.Error):
                found = [each for each in self.descendants() if each.name() == "py-spy"]
                return len(found) == count and all(s.num_threads() > 2 for s in found) and found

        return until(spies)

    def report(self):
        done = cli("report", self.folder, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


def _is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def attach(lab):  # noqa: F811
    def start(*words, metrics=False, prefix=(), **options):
        flags = ["--out=out.run", "--time=100s", *["--no-metrics"] * (not metrics)]
        lab.runs.append(Attach(lab, [*prefix, DSW_AGENT, "attach", *flags, *words], **options))
        return lab.runs[-1]

    return start
