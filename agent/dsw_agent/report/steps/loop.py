"""What every way of finding steps gives."""

from dataclasses import dataclass

from dsw_agent.report.summary.arrays import Integers


@dataclass
class Loop:
    """N + 1 starts make N steps: the last step that began has no known length."""

    edges: Integers  # when each step began, on the GPU if there is one
    cpu_edges: Integers  # when the CPU began it, which can be several steps earlier
    source: str  # "ranges", "kernels" or "metrics"
    name: str = "step"
    numbers: Integers | None = None  # those that the job gave the steps
    thread: int | None = None  # that runs the loop, if that is not the main thread
    sure_starts: bool = True  # else only the period is known, and a step begins after a pause
