"""The command line's side of a run: it plans, starts the recorder, and then only follows it."""

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import sys
import time

from dsw_agent import exit_codes, protocol
from dsw_agent.client.connection import ask, readable
from dsw_agent.client.waiting import WaitingDisplay
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.host.permissions import counter_warning
from dsw_agent.profiling import command, run_folder
from dsw_agent.profiling.command import Command
from dsw_agent.profiling.nsys import messages
from dsw_agent.profiling.nsys import plan as planning
from dsw_agent.profiling.nsys.handover import PASSED_ON, Handover, Link
from dsw_agent.profiling.nsys.job_output import JobOutput
from dsw_agent.profiling.nsys.plan import PauseRules, Plan
from dsw_agent.profiling.on_demand import ended_runs, registry
from dsw_agent.profiling.on_demand.ended_runs import name_of
from dsw_agent.profiling.options import Options
from dsw_agent.profiling.recording.limits import SMALLEST_REPORT_BYTES
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.text import printable, say
from dsw_agent.units import format_size


def profile(found: Command, options: Options) -> int:
    _fill_closed_streams()
    plan = planning.make(found, options)
    _check_max_disk(options)
    names = plan.output.names(found.environment)
    run_folder.check(names)
    status = _daemon_status(plan.options)
    plan = dataclasses.replace(plan, rules=PauseRules.of(status))
    name = options.name or plan.session_name
    if options.dry_run:
        for paragraph in messages.opening(plan, names.folder, name or name_of(names.folder)):
            say(paragraph)
        print("\n".join(map(printable, messages.calls(plan, names.folder))))
        return 0
    claimed = registry.claim(name, exactly=True) if options.name else None
    folder = _take_folder(plan, status)
    listener, name = claimed or registry.claim(name or name_of(folder.path), exactly=False)
    ended_runs.remember(name, folder.path)
    for paragraph in messages.opening(plan, folder.path, name):
        say(paragraph)
    if not plan.options.trace_only and (warning := counter_warning()):
        say(f"warning: {warning}")

    log = os.open(folder.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    output = JobOutput(log, shown=plan.shows_output and not options.detach)
    ours, theirs = Link.pair()
    link = Link(ours)
    _pass_signals_on(link)
    with listener, theirs:
        recorder = _start_recorder(plan, name, folder, (listener, theirs), output, log)
    detached = _follow(plan.options, link)
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_DFL)
    output.finish()
    if detached:
        say(f"run {name} continues in the background. Its log is {folder.log}.")
        return 0
    if (exit_code := recorder.wait()) < 0:
        raise AgentError(
            f"the run's recorder was killed by signal {-exit_code}, so recording has ended.\n"
            f"If the job had started, it continues. Its output goes to {folder.log}."
        )
    return exit_code


def _fill_closed_streams() -> None:
    """Otherwise a pipe of ours would take a closed stream's number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _check_max_disk(options: Options) -> None:
    if (most := options.max_disk) is not None and most < SMALLEST_REPORT_BYTES:
        least = format_size(SMALLEST_REPORT_BYTES)
        raise UsageError(f"--max-disk {format_size(most)} is too small: give {least} or more.")


def _daemon_status(options: Options) -> protocol.Message | None:
    if options.trace_only:
        return None
    try:
        return ask({"op": "status"})
    except AgentError as error:
        if not (options.dry_run or options.kernel):
            raise
        say(f"warning: {error}")
        return None


def _take_folder(plan: Plan, status: protocol.Message | None) -> RunFolder:
    options, environment = plan.options, plan.nsys.environment
    gpus = run_folder.gpu_names(options.gpus, status)
    rank = command.rank(environment, plan.job_as_typed)
    version, job = plan.nsys.version, plan.job_as_typed
    record = run_folder.new_manifest("nsys", version, job, options.note, gpus, rank)
    while True:
        names = plan.output.names(environment)
        try:
            return RunFolder.take(names, record, options.max_disk)
        except UsageError as error:  # ranks that start together can choose the same number
            if error.code != "in_use" or plan.output.names(environment) == names:
                raise


def _pass_signals_on(link: Link) -> None:
    def hang_up(*_: object) -> None:
        link.send("detach")
        sys.exit(exit_codes.for_signal(signal.SIGHUP))

    for number in PASSED_ON:
        signal.signal(number, lambda number, _: link.send("signal", number=number))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, hang_up)


def _start_recorder(
    plan: Plan,
    name: str,
    folder: RunFolder,
    sockets: tuple[socket.socket, socket.socket],
    output: JobOutput,
    log: int,
) -> subprocess.Popen[bytes]:
    handover = Handover(
        plan=plan,
        name=name,
        folder=folder,
        listener=sockets[0].fileno(),
        link=sockets[1].fileno(),
        stdin=os.open(os.devnull, os.O_RDONLY) if plan.options.detach else os.dup(0),
        output=output.pipes,
        inherited=_inherited(),
    )
    recorder = subprocess.Popen(
        [sys.executable, "-m", "dsw_agent.profiling.nsys.recorder"],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        cwd="/",  # `-m` imports from here, where the user's modules must not shadow Python's
        pass_fds=handover.descriptors,
        start_new_session=True,
    )
    assert recorder.stdin
    with contextlib.suppress(BrokenPipeError), recorder.stdin:
        pickle.dump(handover, recorder.stdin)
    os.close(handover.stdin)
    os.close(folder.lock)  # from now on the run lives as long as its recorder
    return recorder


def _inherited() -> tuple[int, ...]:
    """Python marks all that it opens itself as not inheritable."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return tuple(found)


def _follow(options: Options, link: Link) -> bool:
    """Show the recorder's messages. Returns whether it continues without this process."""
    parent = os.getppid()
    with contextlib.closing(WaitingDisplay()) as display:
        while True:
            if not readable([link.fileno()], time.monotonic() + 1):
                display.tick()
                if options.kernel and os.getppid() != parent:
                    sys.exit(exit_codes.FAILED)  # Jupyter has gone, and a kernel goes with it
            elif (message := link.receive()) is None:
                return False
            elif _show(message, display) and options.detach:
                link.send("detach")
                return True


def _show(message: protocol.Message, display: WaitingDisplay) -> bool:
    """Returns whether the run has got as far as it can without a wait."""
    if isinstance(queued := protocol.to_event(message), protocol.Queued):
        display.update(queued)
        return queued.reason not in ("pausing", "detecting")
    display.close()
    if message["event"] == "say":
        say(message["text"])
    return bool(message["event"] == "launched")
