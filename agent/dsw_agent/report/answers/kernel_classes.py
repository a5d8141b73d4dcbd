"""What kinds of kernel take the time, and in which precision?"""

from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.kernel_classes import classify
from dsw_agent.report.model import KernelClass, Timing


def shares(steady: SteadyState) -> dict[str, float]:
    """Of each kernel. Where several run at once, the one that began first has the time."""
    owned = steady.kernel_totals("owned") if steady.gpus else {}
    return {name: ns / max(steady.span_ns, 1) for name, ns in owned.items()}


def table(kernels: list[Timing], steady: SteadyState) -> list[KernelClass]:
    # ncu has no timeline, so its shares are of the kernels' time.
    total_ns = max(sum(kernel.total_ns for kernel in kernels), 1)
    known = shares(steady) if steady.gpus else {k.name: k.total_ns / total_ns for k in kernels}
    rows: dict[tuple[str, str | None], KernelClass] = {}
    for kernel in kernels:
        key = classify(kernel.name)
        row = rows.setdefault(key, KernelClass(*key, 0, 0, 0.0))
        row.count += kernel.count
        row.total_ns += kernel.total_ns
        row.share += known.get(kernel.name, 0)
    for row in rows.values():
        row.share = round(row.share, 4)
    return sorted(rows.values(), key=lambda row: (-row.share, -row.total_ns))
