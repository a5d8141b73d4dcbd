"""The answers for a job that was seen from outside: by `attach`, or in GPU metrics alone."""

from dsw_agent.report.answers import activity, stacks, stalls
from dsw_agent.report.answers.recording import Part
from dsw_agent.report.model import Report
from dsw_agent.report.read.attach import Watched


def add(report: Report, parts: list[Part], watched: Watched) -> None:
    busy = activity.busy_by_gpu(parts)
    step_seconds = report.steps.median_ns / 1e9 if report.steps else None
    report.stacks = stacks.lines(watched, busy)
    report.stalls = stalls.stalls(watched, busy, step_seconds)
    report.utilization = activity.utilization(watched)
    report.details.activity = activity.over_time(watched, busy)
    report.details.flames = stacks.flames(watched)
    report.warnings += watched.warnings
    if report.steps is None and (busy or report.profiler == "attach"):
        report.no_steps = (
            "No loop was found in the GPU's metrics. That takes three steps in one segment, "
            "each of 1 ms or more, which do the same work."
            if parts
            else "They are found in GPU metrics, and this run has none."
        )
