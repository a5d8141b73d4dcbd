"""What `attach` will be able to see, and in a slot whether it gets GPU metrics with no job."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from dsw_agent.attach import spy
from dsw_agent.attach.stacks import how_to_get_the_right
from dsw_agent.doctor.commands import Commands, summary
from dsw_agent.doctor.finding import REPORT_IT, Check, Finding
from dsw_agent.doctor.instance import Instance
from dsw_agent.errors import UsageError
from dsw_agent.profiling import manifest

_ATTACH, _LIVE = Check("attach"), Check("live_attach")

_AGENT = (sys.executable, "-m", "dsw_agent")
_JOB = "import os, time; os.makedirs(f'attach/{os.getpid()}'); time.sleep(120)"
_WORKING_PERCENT = 20


def check(instance: Instance, commands: Commands, statuses: Mapping[str, str]) -> Finding:
    """`statuses` are those of the profilers' checks. The GPU's views have remedies of their own."""
    lacks = {
        "the daemon": not instance.daemon,
        "nsys": statuses["nsys"] != "ok",
        "the right to read the counters": statuses["counters"] == "fault",
    }
    needs = " and ".join(name for name, is_lacking in lacks.items() if is_lacking)
    problem, remedy = _why_no_stacks(commands)
    views = {
        "GPU utilisation": "" if instance.inventory.gpus else "NVML lists no GPU",
        "Python stacks": problem,
        "GPU metrics": needs and f"they need {needs}",
    }
    seen = ", ".join(view for view, why in views.items() if not why) or "nothing"
    unseen = [f" No {view}: {why}." for view, why in views.items() if why]
    message = f"`attach` will see {seen}.{''.join(unseen)}"
    return _ATTACH.warning(message, remedy) if problem else _ATTACH.ok(message)


def check_live(commands: Commands) -> Finding:
    """It starts no GPU work, so whether metrics show another's work is seen only beside a job."""
    folder = Path(commands.folder, "attach.run")
    with _python_job(commands) as pid:
        words = ("attach", "--time=2s", f"--out={folder}", pid)
        call = commands.spawn(*_AGENT, *words, timeout_seconds=60).finish()
    try:
        run = manifest.load(folder)
    except UsageError:
        return _LIVE.warning(f"`attach` failed: {summary(call)}.", REPORT_IT)
    if not run.good_segments:
        why = (line for line in run.missing if line.startswith("No GPU metrics"))
        return _LIVE.warning(next(why, f"`attach` got no GPU metrics: {summary(call)}."), REPORT_IT)
    recorded = "`attach` recorded GPU metrics with no job of its own"
    by_nvml, by_metrics = _busiest_percents(commands, folder)
    if by_nvml < _WORKING_PERCENT:
        return _LIVE.ok(f"{recorded}. To check that they show a job's work, run this beside a job.")
    if by_metrics < by_nvml / 4:
        return _LIVE.warning(
            f"{recorded}, but they show {by_metrics:.0f}% activity and NVML shows {by_nvml:.0f}%.",
            f"Use `attach --no-metrics` on this instance. {REPORT_IT}",
        )
    return _LIVE.ok(f"{recorded}, and they show another process's work.")


def _why_no_stacks(commands: Commands) -> tuple[str, str]:
    """With the remedy. As in `attach`, py-spy reads a process that is not its own child."""
    if not (program := spy.find_program()):
        return "py-spy is not installed", "Run `pip install py-spy`."
    with _python_job(commands) as pid:
        call = commands.run(program, "dump", "--nonblocking", f"--pid={pid}")
    if call.exit_code == 0:
        return "", ""
    if (problem := spy.problem_in(call.output)) == spy.DENIED:
        return "no right to read another process's memory", how_to_get_the_right()
    return problem, "Run `pip install --upgrade py-spy`."


@contextlib.contextmanager
def _python_job(commands: Commands) -> Iterator[str]:
    """The id of a Python process that has finished starting."""
    marks = Path(commands.folder, "attach")
    job = commands.spawn(sys.executable, "-I", "-S", "-c", _JOB, timeout_seconds=120)
    try:
        while job.is_running() and not (marks / str(job.pid)).exists():
            time.sleep(0.01)
        yield str(job.pid)
    finally:
        job.kill()


def _busiest_percents(commands: Commands, folder: Path) -> tuple[float, float]:
    """By NVML and by the metrics. Both are 0 without the `report` extra."""
    output = commands.run(*_AGENT, "report", "--json", os.fspath(folder)).output
    with contextlib.suppress(ValueError):
        report = json.JSONDecoder().raw_decode(output, output.index("{\n"))[0]
        return (
            max(gpu["mean_percent"] or 0 for gpu in report["utilization"]),
            max(100 * gpu["compute_ns"] / max(gpu["span_ns"], 1) for gpu in report["gpus"]),
        )
    return 0, 0
