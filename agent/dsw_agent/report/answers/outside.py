"""The answers for a job that was seen from outside: by `attach`, or in GPU metrics alone."""

import numpy as np

from dsw_agent.report.answers import activity, stacks, stalls
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.model import Report
from dsw_agent.report.read.attach import Watched


def add(report: Report, steady: SteadyState, watched: Watched) -> None:
    busy, steps = activity.busy_by_gpu(steady.parts), None
    if (lead := steady.lead) and watched.tracks:
        starts = np.array([lead.started(index) or 0 for index in range(len(lead.lengths))])
        steps = stalls.Steps(float(np.median(lead.lengths)) / 1e9, np.sort(starts))
    report.stacks = stacks.lines(watched, busy)
    report.stalls = stalls.stalls(watched, busy, steps)
    report.utilization = activity.utilization(watched)
    report.details.activity = activity.over_time(watched, busy)
    report.details.flames = stacks.flames(watched)
    report.warnings += watched.warnings
    if report.steps is None and (busy or report.profiler == "attach"):
        report.no_steps = (
            "No loop was found in the GPU's metrics. That takes three steps in one segment, "
            "each of 1 ms or more, which do the same work."
            if steady.parts
            else "They are found in GPU metrics, and this run has none."
        )
