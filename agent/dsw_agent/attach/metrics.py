"""The view of GPU metrics: the recorder's segments, from an nsys that has no job."""

import dataclasses
import os
import shutil
import tempfile
import threading

from dsw_agent.client import gpus
from dsw_agent.client.connection import ask
from dsw_agent.client.gpus import Selection
from dsw_agent.client.messages import hold_in_words
from dsw_agent.client.waiting import WaitingDisplay
from dsw_agent.errors import AgentError
from dsw_agent.host import permissions
from dsw_agent.profiling.nsys import gpu_metrics
from dsw_agent.profiling.nsys.binary import Nsys
from dsw_agent.profiling.nsys.metrics import metrics_loop
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.recording.schedule import Schedule
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.protocol import Queued, Request

SHORT_RUN_SECONDS = 120  # up to this, metrics are taken all the time

_SEGMENT_SECONDS, _EVERY_SECONDS = 10, 600
_SAMPLES_A_SECOND = 20_000  # for all GPUs together; nsys's default is 10,000 for each
_DISK_SHARE = 0.8  # of --max-disk, so that the stacks go on when the metrics have filled theirs


def schedule(seconds: float, segment: float | None, every: float | None, wait: float) -> Schedule:
    if seconds > SHORT_RUN_SECONDS or every:
        every = every or max(_EVERY_SECONDS, segment or 0)
        segment = segment or min(_SEGMENT_SECONDS, every)
    return Schedule(segment=segment, every=every, duration=seconds, wait=wait)


class Source:
    """An nsys that can take the metrics of these GPUs. Raises AgentError if there is none."""

    def __init__(self, selection: Selection | None, gpu_count: int) -> None:
        self.selection = selection
        self.hold = ask({"op": "status"})["monitor"].get("hold")
        if not shutil.which("nsys"):
            raise AgentError("nsys is not on PATH.\n`dsw-agent doctor` says how to get it.")
        if (access := permissions.counter_access()).allowed is False:
            raise AgentError(f"{access.reason}.\n{access.remedy}")
        environment = _environment(selection)
        # In a shared TMPDIR, this nsys would empty a live recording of another version.
        with tempfile.TemporaryDirectory(prefix="dsw-agent-") as private:
            nsys = Nsys.find("nsys", environment | {"TMPDIR": private})
            if nsys.finds_no_gpu():
                raise AgentError("nsys finds no GPU.\n`dsw-agent doctor` says why.")
            devices = gpu_metrics.within(nsys, "all", selection) if selection else "all"
        self.nsys = dataclasses.replace(nsys, environment=environment)
        self.flags = [f"--{self.nsys.gpu_metrics_flag}={devices}"]
        if (count := len(selection.uuids) if selection else gpu_count) > 2:
            self.flags.append(f"--gpu-metrics-frequency={_SAMPLES_A_SECOND // count}")


class Metrics:
    """Records on a thread of its own, from the moment at which it is made."""

    def __init__(self, source: Source, plan: Schedule, folder: RunFolder, note: str) -> None:
        self._folder = folder
        self._problem: str | None = None
        self._display = WaitingDisplay()
        uuids = source.selection.uuids if source.selection else None
        request = Request(yields=True, note=note, program="attach", gpus=uuids)
        messenger = Messenger(self._hear)
        self.loop = metrics_loop(
            source.nsys,
            source.flags,
            plan,
            request,
            folder,
            messenger,
            share=_DISK_SHARE,
            stripped=True,
        )
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    @property
    def has_begun(self) -> bool:
        """The first slot has come, or is no longer waited for."""
        if not (begun := self.loop.begun.is_set()):
            self._display.tick()
        return begun

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    def why_none(self) -> str | None:
        """Why it has no segment, and none in progress."""
        segments = self._folder.manifest.segments
        if any(segment.status not in ("failed", "empty") for segment in segments):
            return None
        if self.loop.ending is Ending.CANCELLED:
            return "the request for a slot was cancelled."
        if problem := self._problem or next((s.problem for s in reversed(segments)), None):
            return f"{problem.rstrip('.')}.\n`dsw-agent doctor --live` tries them on their own."
        obstacle = self.loop.obstacle or "the run ended before its first slot"
        return f"{obstacle.rstrip('.')}.\nTry again later, or with a longer --wait."

    def stop(self, ending: Ending) -> None:
        self.loop.stop(ending)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            self.loop.run()
        except AgentError as error:
            self._problem = str(error)
        finally:
            self._display.close()

    def _hear(self, event: str, **fields: object) -> None:
        if event == "queued":
            self._display.update(Queued(**fields))  # type: ignore[arg-type]
        else:
            self._display.close()


def why_no_slot(source: Source, seconds: float) -> str | None:
    """A hold that outlasts this time is not waited for."""
    if source.hold and source.hold["seconds"] > seconds:
        return f"{hold_in_words(source.hold)}.\nTry again when it has ended."
    return None


def _environment(selection: Selection | None) -> dict[str, str]:
    """The GPUs that this shell hides may be the job's."""
    own = {name: value for name, value in os.environ.items() if name != gpus.VISIBLE}
    return own | selection.environment if selection else own
