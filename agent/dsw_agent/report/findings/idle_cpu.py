"""The GPU waits for other work of the CPU."""

from collections.abc import Iterator

from dsw_agent.report.answers.gpu_time import NO_CALL
from dsw_agent.report.findings.job import Job, inside, quoted
from dsw_agent.report.model import Finding
from dsw_agent.report.range_names import name_of


def find(job: Job) -> Iterator[Finding]:
    if not (share := job.idle_share("cpu")):
        return
    where = job.where("idle/cpu")
    yield job.finding(
        "gpu_idle",
        "cpu",
        share,
        where,
        f"{job.the_gpu_is} idle {job.amount(share)} while the CPU does other work{inside(where)}.",
        "Make that code faster, or run it in the background." if where else _how_to_see_more(job),
    )


def _how_to_see_more(job: Job) -> str:
    places = job.places("idle/cpu")
    listed = sorted(places, key=lambda path: -places[path])[:3]
    if sum(places[path] for path in listed) >= 0.5:
        parts = ", ".join(f"{quoted(name_of(path))} ({places[path]:.0%})" for path in listed)
        return f"The largest parts are {parts}. Make that code faster, or run it in the background."
    idle_ns = job.steady.time("idle")
    calls = (c for c in job.report.idle_calls if c.name != NO_CALL and 3 * c.idle_ns >= idle_ns)
    call = next(calls, None)
    seen = f"It is in {quoted(call.name)} for {call.idle_ns / idle_ns:.0%} of it. " if call else ""
    ranges = "`with torch.profiler.record_function(...):`"
    if job.report.profiler != "torch":
        ranges = "NVTX ranges" + " (nsys's `--pytorch` adds them)" * job.uses("at::")
    return f"{seen}To see which code it is, add {ranges}, or run `dsw-agent attach`."
