"""One `attach`: its views, its folder, and its answers to `runs` and `stop`."""

import dataclasses
import itertools
import math
import os
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from dsw_agent import protocol
from dsw_agent.attach import metrics, pieces, spy
from dsw_agent.attach.job import Job
from dsw_agent.attach.metrics import Metrics, Source
from dsw_agent.attach.stacks import Stacks
from dsw_agent.attach.utilization import Utilization
from dsw_agent.attach.watch import TICK_SECONDS, Watch
from dsw_agent.client import gpus as chosen_gpus
from dsw_agent.client.connection import Channel
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.host import gpus
from dsw_agent.profiling.manifest import FOLDER_SUFFIX
from dsw_agent.profiling.on_demand import ended_runs, registry, server
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.run_folder import Names, RunFolder, check, new_manifest
from dsw_agent.protocol import Message
from dsw_agent.text import say
from dsw_agent.units import format_duration

_START_SECONDS = 5  # for NVML and py-spy to begin


class Options(NamedTuple):
    pids: list[int]
    time: float
    wait: float
    no_metrics: bool
    segment: float | None
    every: float | None
    max_disk: int | None
    gpus: str | None
    out: str | None
    note: str


class Run:
    """Making one finds the job and the views, and takes the folder. It starts no process."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.signal: int | None = None  # the one that ended it
        self._missing: dict[str, list[str]] = {}  # by view
        self._stopping, self._finished = threading.Event(), threading.Event()
        self._metrics: Metrics | None = None
        self._piece_count, self._has_data = 0, False
        check(names := Names(_folder_path(options.out)))
        inventory = gpus.inventory()
        selection = chosen_gpus.choose(options.gpus, os.environ)
        self._job = _find_job(options.pids, inventory, selection)
        numbers = selection.numbers if selection else self._job.gpu_numbers
        self._gpus = [g for g in inventory.gpus if g.uuid and (not numbers or g.index in numbers)]
        self._find_views(inventory, selection)
        version = self._source.nsys.version if self._source else None
        record = new_manifest("attach", version, [], options.note, [g.name for g in self._gpus])
        record.missing = self.missing
        self.folder = RunFolder.take(names, record, options.max_disk)
        self._listener, self.name = registry.claim(ended_runs.name_of(names.folder), False)
        ended_runs.remember(self.name, self.folder.path)

    @property
    def missing(self) -> list[str]:
        return [line for lines in self._missing.values() for line in lines]

    def announce(self) -> None:
        ranks = [
            f"{rank.pid}" if rank.rank is None else f"{rank.pid} (rank {rank.rank})"
            for rank in self._job.ranks
        ]
        helpers = len(self._job.members) - len(ranks)
        numbers = ", ".join(str(gpu.index) for gpu in self._gpus)
        say(
            f"watching process {', '.join(ranks)}"
            + f" and {helpers} helper{'s' * (helpers > 1)}" * bool(helpers)
            + f" on GPU {numbers}" * bool(numbers)
            + f" for {format_duration(self.options.time)}. The job is not touched."
        )
        for line in self.missing:
            say(line)

    def record(self) -> None:
        """Returns when all is written. Raises AgentError if nothing was seen."""
        began, state = time.time(), "failed"
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        threading.Thread(
            target=server.serve, args=(self._listener, self._answer), daemon=True
        ).start()
        try:
            self._watch()
            if self._has_data or self.folder.manifest.good_segments:
                state = "finished"
        finally:
            self.folder.finish(state, 0 if state == "finished" else 1, (began, time.time()))
            self._finished.set()
        if state == "failed":
            raise AgentError("\n".join(["nothing was seen of the job.", *self.missing]), "no_view")

    def _find_views(
        self, inventory: gpus.Inventory, selection: chosen_gpus.Selection | None
    ) -> None:
        if not self._gpus:
            why = inventory.problem or "NVML lists no GPU"
            self._missing["nvml"] = [f"No GPU utilisation: {why}. See `dsw-agent doctor`."]
        elif shared := self._job.shared_gpus([gpu.index for gpu in self._gpus]):
            self._missing["shared"] = [
                f"Other processes use GPU {', '.join(map(str, shared))} too. "
                "A GPU's figures are those of all its work, not only of this job's."
            ]
        program = spy.find_program()
        self._stacks = Stacks(program, self._job) if program else None
        self._missing["stacks"] = self._stacks.missing() if self._stacks else [spy.NOT_INSTALLED]
        self._source = None if self.options.no_metrics else self._find_source(inventory, selection)
        if not (self._gpus or self._source or self._readable_stacks):
            raise AgentError(
                "\n".join(["there is no way to see this job.", *self.missing]), "no_view"
            )

    def _find_source(
        self, inventory: gpus.Inventory, selection: chosen_gpus.Selection | None
    ) -> Source | None:
        try:
            if selection or len(self._gpus) in (0, len(inventory.gpus)):
                source = Source(selection, len(self._gpus))
            else:  # the job's own GPUs, so that other people can use the rest
                source = Source(chosen_gpus.choose(",".join(g.uuid for g in self._gpus), {}), 0)
        except AgentError as error:
            self._note_no_metrics(str(error))
            return None
        patience = self.options.wait + (0 if self._is_short else self.options.time)
        self._note_no_metrics(why := metrics.why_no_slot(source, patience))
        return None if why else source

    @property
    def _readable_stacks(self) -> Stacks | None:
        return self._stacks if self._stacks and self._stacks.is_watching else None

    @property
    def _is_short(self) -> bool:
        return self.options.time <= metrics.SHORT_RUN_SECONDS

    def _watch(self) -> None:
        options, source = self.options, self._source
        utilization = Utilization(self._gpus) if self._gpus else None
        watch = Watch(self._job, self._stacks, utilization, self._keep)
        if source:
            plan = metrics.schedule(options.time, options.segment, options.every, options.wait)
            if metrics.why_no_slot(source, options.wait):
                plan = dataclasses.replace(plan, wait=0)
            self._metrics = Metrics(source, plan, self.folder, options.note)
        ending = Ending.ERROR
        try:
            ending = self._follow(watch, utilization)
        finally:
            if self._metrics:
                self._metrics.stop(ending)
            try:
                watch.close()
            finally:
                if self._metrics:
                    self._metrics.join()
                    self._note_no_metrics(self._metrics.why_none())
                self._publish_missing()

    def _follow(self, watch: Watch, utilization: Utilization | None) -> Ending:
        began, ends_at, recorder = time.monotonic(), math.inf, self._metrics
        while not self._stopping.is_set():
            now = time.monotonic()
            is_starting = now < began + _START_SECONDS and any(
                view and not view.has_seen for view in (utilization, self._readable_stacks)
            )
            if ends_at == math.inf and (recorder.has_begun if recorder else not is_starting):
                ends_at = now + self.options.time
                if recorder and self._is_short and not self.folder.manifest.segments:
                    recorder.stop(Ending.STOP)  # a late slot would record only a part
            is_recording = bool(recorder and recorder.loop.phase == "recording")
            watch.tick(dense=is_recording or self._is_short)
            if self._job.has_ended:
                say("the job has ended.")
                return Ending.JOB_EXIT
            if now >= ends_at:
                return Ending.DURATION
            nvml_works = utilization and (utilization.has_seen or now < began + _START_SECONDS)
            self._note_missing(nvml_failed=bool(utilization and not nvml_works))
            if not (
                nvml_works
                or self._readable_stacks
                or self._has_data
                or (recorder and not recorder.is_over)
            ):
                break
            self._stopping.wait(min(TICK_SECONDS, ends_at - now))
        return Ending.STOP

    def _keep(self, piece: pieces.Piece) -> None:
        readings = (
            value for gpu in piece.gpus for value in gpu.utilization_percent + gpu.memory_mib
        )
        has_data = bool(piece.threads) or any(value is not None for value in readings)
        if not (has_data or self._source):  # with metrics, it still names the job's processes
            return
        data, problem = pieces.encode(piece), None
        try:
            if len(data) > self.folder.spare_bytes():
                problem = f"the disk is nearly full, or {self.folder.limit_in_words()} is reached"
            else:
                self._piece_count += 1
                pieces.save(self.folder.path, self._piece_count, data)
                self._has_data = self._has_data or has_data
        except OSError as error:
            problem = f"cannot write to {self.folder.path}: {error.strerror}"
        if problem:
            self._missing["disk"] = [f"Some stacks and utilisation were not kept: {problem}."]

    def _note_missing(self, nvml_failed: bool) -> None:
        if nvml_failed:
            self._missing["nvml"] = [
                "No GPU utilisation: NVML gives none, as in MIG mode. See `dsw-agent doctor`."
            ]
        elif self._gpus:
            self._missing.pop("nvml", None)
        if self._stacks:  # a rank that has ended stays on the list
            known = self._missing["stacks"]
            known += [line for line in self._stacks.missing() if line not in known][
                : 10 - len(known)
            ]
        if self._metrics and self._metrics.has_begun:
            self._note_no_metrics(self._metrics.why_none())
        self._publish_missing()

    def _note_no_metrics(self, why: str | None) -> None:
        self._missing["metrics"] = [f"No GPU metrics: {' '.join(why.split())}"] if why else []

    def _publish_missing(self) -> None:
        record = self.folder.manifest
        if (missing := self.missing) != record.missing:
            for line in missing:
                if line not in record.missing:
                    say(line)
            record.missing = missing
            self.folder.save()

    def _on_signal(self, number: int, _: object) -> None:
        """A second one ends it at once. Its children then end by themselves."""
        self.signal = number
        signal.signal(number, signal.SIG_DFL)
        self._stopping.set()

    def _answer(self, request: Message, _: Channel) -> Message:
        if request.get("op") == "stop" and not request.get("job"):
            self._stopping.set()
            self._finished.wait()
        elif request.get("op") != "status":
            message = (
                f"run {self.name} is an `attach`, which never touches its job and takes no "
                f"captures.\n`dsw-agent stop {self.name}` ends it."
            )
            return protocol.error("usage", message)
        phase = self._metrics.loop.phase if self._metrics else None
        state = phase if phase in ("recording", "writing") else "watching"
        return server.status(
            self.name, self.folder, "stopped" if self._finished.is_set() else state
        )


def _folder_path(out: str | None) -> Path:
    if out == "":
        raise UsageError("--out is empty: give the name of a new folder.")
    numbered = (f"attach{number}{FOLDER_SUFFIX}" for number in itertools.count(1))
    return Path(os.path.abspath(out or next(n for n in numbered if not os.path.lexists(n))))


def _find_job(
    pids: list[int], inventory: gpus.Inventory, selection: chosen_gpus.Selection | None
) -> Job:
    if pids:
        return Job.named(pids, inventory.gpus)
    return Job.of_this_user(inventory.gpus, selection.numbers if selection else ())
