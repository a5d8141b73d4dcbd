"""Says why the job is slow. Each other file here holds one cause, and is found by itself.

Such a file has a function `find(job)`, which yields its findings. `job.py` has what they share.
"""

import importlib
import pkgutil

from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.findings import idle_from_outside
from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import Finding, Report, has_untraced_work, work_repeats

MAX_FINDINGS = 5
MIN_WAITING = 0.05  # if the CPU waits for the GPU less than this, faster kernels save little


def find(report: Report, steady: SteadyState) -> tuple[list[Finding], str | None]:
    """The findings in order, or else what was checked."""
    job = Job(report, steady)
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    modules = [module for module in map(importlib.import_module, names) if hasattr(module, "find")]
    # A last resort has to know what the others have explained.
    for module in sorted(modules, key=lambda each: hasattr(each, "LAST_RESORT")):
        job.findings += module.find(job)

    idle = [finding.share for finding in job.findings if finding.kind == "gpu_idle"]
    kernel_limit = min(idle) if idle and job.waiting_share < MIN_WAITING else 1

    for finding in job.findings:
        if finding.kind == "kernel" and kernel_limit < 1:
            finding.message += " This helps only after the idle time is fixed."

    def order(finding: Finding) -> tuple[bool, float, bool, float]:
        is_kernel = finding.kind == "kernel"
        saves = min(finding.share, kernel_limit) if is_kernel else finding.share
        return finding.cause == "dominant", -saves, is_kernel, -finding.share

    findings = sorted(job.findings, key=order)[:MAX_FINDINGS]
    return findings, None if findings else _what_was_checked(job)


def _what_was_checked(job: Job) -> str:
    if job.report.profiler == "attach" and not job.steady.gpus:
        return idle_from_outside.what_was_seen(job)
    if not job.steady.gpus:
        if job.report.steps is None:
            return "None. No GPU work was recorded, and there are no steps."
        return "None. No steps are far slower than the others. No GPU work was recorded."
    if not (work_repeats(job.report) or job.report.details.activity):
        return "None. Too few kernels ran to separate start-up from the job's normal work."
    if any(map(has_untraced_work, job.report.gpus)):
        return "None. The GPU's idle time was not checked: see the warning."
    if (idle := job.share("idle")) >= job.MIN_IDLE:
        return (
            f"None. The GPU is idle {idle:.0%} of the time, but no one cause that the recording "
            "shows has a large part of that."
        )
    unseen = " The kernels inside its graphs were not recorded." * (
        job.share("compute/graph") > 0.5
    )
    return (
        f"None. The job looks healthy: the GPU works {1 - idle:.0%} of the time, and no wait, copy "
        f"or kind of kernel is a large cost.{unseen}"
    )
