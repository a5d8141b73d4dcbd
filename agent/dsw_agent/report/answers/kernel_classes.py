"""What kinds of kernel take the time, and in which precision?"""

from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.kernel_classes import classify
from dsw_agent.report.model import KernelClass, Timing


def table(kernels: list[Timing], steady: SteadyState) -> list[KernelClass]:
    owned = steady.kernel_totals("owned") if steady.gpus else {}
    rows: dict[tuple[str, str | None], KernelClass] = {}
    for kernel in kernels:
        key = classify(kernel.name)
        row = rows.setdefault(key, KernelClass(*key, 0, 0, 0.0))
        row.count += kernel.count
        row.total_ns += kernel.total_ns
        row.share += owned.get(kernel.name, 0) / max(steady.span_ns, 1)
    total_ns = sum(kernel.total_ns for kernel in kernels)
    for row in rows.values():
        # ncu has no timeline, so its shares are of the kernels' time.
        row.share = round(row.share if steady.gpus else row.total_ns / max(total_ns, 1), 4)
    return sorted(rows.values(), key=lambda row: (-row.share, -row.total_ns))
