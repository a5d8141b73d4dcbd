"""What findings ask about the job, and the words that they share."""

import re
from collections import Counter
from functools import cache, cached_property

from dsw_agent.report import range_names
from dsw_agent.report.answers import slow_steps
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.answers.track import is_under
from dsw_agent.report.model import Finding, Report, has_untraced_work, work_repeats
from dsw_agent.report.names import clipped, nanoseconds
from dsw_agent.report.range_names import SEPARATOR
from dsw_agent.text import printable


def quoted(name: str) -> str:
    return f"`{clipped(printable(name)).replace('`', chr(39))}`"


class Job:
    """All shares are of the steady state of all GPUs, and no moment is in two of them."""

    # The share from which each is a finding.
    MIN_IDLE = 0.15  # all idle time
    MIN_SHARE = 0.1  # one cause of idle time, a kind of copy, communication, or slow steps
    MIN_KERNELS = 0.15  # a class of kernels

    def __init__(self, report: Report, steady: SteadyState) -> None:
        self.report, self.steady = report, steady
        self._slow_steps = cache(slow_steps.of)
        self.findings: list[Finding] = []
        self.explained: set[str] = set()  # the labels that have a finding

    def share(self, *labels: str) -> float:
        """Without the extra time of slow steps, if that is a finding of its own."""
        total = sum(ns for name, ns in self._time.items() if any(is_under(name, o) for o in labels))
        return total / max(self.steady.span_ns, 1)

    def idle_share(self, cause: str) -> float:
        """0 unless it is large enough for a finding, and can be trusted."""
        trusted = work_repeats(self.report) and not any(map(has_untraced_work, self.report.gpus))
        enough = self.steady.time("idle") >= self.MIN_IDLE * self.steady.span_ns
        share = self.share(f"idle/{cause}")
        return share if trusted and enough and share >= self.MIN_SHARE else 0.0

    @cached_property
    def waiting_share(self) -> float:
        """Of the CPU for the GPU; 1 if that was not recorded."""
        waits = [track.waiting for track in self.steady.gpus]
        known = [int(each.sum()) for each in waits if each is not None]
        return sum(known) / max(self.steady.span_ns, 1) if known else 1.0

    @cached_property
    def slow(self) -> slow_steps.SlowSteps | None:
        """The lead's slow steps, if they are a finding. Input and stalls have their own."""
        if self.steady.lead is None or (slow := self._slow_steps(self.steady.lead)) is None:
            return None
        waits_ns = slow.by_label.get("idle/input", 0) + slow.by_label.get("idle/stall", 0)
        is_input = waits_ns >= 0.75 * slow.excess_ns
        return slow if self.slow_share >= self.MIN_SHARE and not is_input else None

    @cached_property
    def slow_share(self) -> float:
        found = filter(None, map(self._slow_steps, self.steady.tracks))
        return sum(each.excess_ns for each in found) / max(self.steady.span_ns, 1)

    @cached_property
    def _time(self) -> dict[str, float]:
        time: dict[str, float] = {}
        for track in self.steady.gpus:
            slow = self._slow_steps(track) if self.slow else None
            for label, ns in track.labels.items():
                extra = slow.by_label[label] if slow else 0
                time[label] = time.get(label, 0) + max(0, int(ns.sum()) - extra)
        return time

    def work(self, column: str, *labels: str) -> Counter[str]:
        """By the name of a kernel or a copy."""
        totals: Counter[str] = Counter()
        for track in self.steady.gpus:
            for key, row in track.work.items():
                label, _, name = key.partition(SEPARATOR)
                if any(is_under(label, outer) for outer in labels):
                    totals[name] += int(row[column].sum())
        return totals

    def places(self, *labels: str) -> dict[str, float]:
        """By path: the share of these labels' time that lies in that range."""
        time: Counter[str] = Counter()
        total = 0
        for track in self.steady.gpus:
            for key, row in track.places.items():
                label, _, path = key.partition(SEPARATOR)
                if any(is_under(label, outer) for outer in labels):
                    total += (ns := int(row["total"].sum()))
                    time.update(dict.fromkeys(range_names.outer_paths(path), ns))
        everywhere = {"", *self._around_the_loop}
        return {path: ns / total for path, ns in time.items() if ns and path not in everywhere}

    @cached_property
    def _around_the_loop(self) -> set[str]:
        """The step, and ranges around many steps. They are no place to look."""
        if (lead := self.steady.lead) is None:
            return set()
        step, span_ns = lead.step or "", lead.lengths.sum()
        return {
            path
            for path, row in lead.ranges.items()
            if (path == step and range_names.is_clearly_a_step(step))
            or (row["total"].sum() >= 0.9 * span_ns and 2 * row["count"].sum() < len(lead.lengths))
        }

    def where(self, *labels: str) -> str | None:
        """The innermost range with half of these labels' time, or else the one with most of it."""
        places = self.places(*labels)
        largest = max(places.values(), default=0)
        outer = (share for path, share in places.items() if _outer(path) not in places)
        is_most = largest >= max(1 / 3, 1 - sum(outer))
        path = range_names.innermost(places, min(largest, 0.5) if is_most else 0.5)
        return path and range_names.name_of(path)

    def uses(self, pattern: str) -> bool:
        """Whether a kernel, a range or a CUDA call with such a name occurs after start-up."""
        return any(re.search(pattern, name) for name in self._names)

    @cached_property
    def _names(self) -> set[str]:
        names = {row.name for row in self.report.cuda_api}
        for track in self.steady.tracks:
            names |= track.kernels.keys() | set(map(range_names.name_of, track.ranges))
        return names

    @property
    def is_compiled(self) -> bool:
        return self.uses(r"^triton_(poi|red|per|tem|_?\d)|Torch-Compiled|CompiledFunction")

    def fix(self, words: str, pytorch: str) -> str:
        """The advice, with a line of PyTorch where the job is PyTorch."""
        is_pytorch = self.report.profiler == "torch" or self.uses(
            r"at::|aten::|^triton_(poi|red|per)"
        )
        end = "" if pytorch.endswith(":") else "."
        return f"{words}: `{pytorch}`{end}" if is_pytorch else f"{words}."

    @property
    def the_gpu_is(self) -> str:
        return "The GPU is" if len(self.steady.gpus) == 1 else "The GPUs are"

    def amount(self, share: float) -> str:
        if (ns := self._per_step(share)) is None:
            return f"{share:.0%} of the time"
        return f"{share:.0%} of the time ({nanoseconds(ns)} a step)"

    def count_per_step(self, count: int) -> float | None:
        steps = sum(len(track.lengths) for track in self.steady.tracks)
        return count / steps if self.steady.uses_steps else None

    def times(self, count: int) -> str:
        per_step = self.count_per_step(count)
        return f"{count:,}" if per_step is None else f"{per_step:,.0f} a step"

    def finding(
        self, kind: str, cause: str | None, share: float, where: str | None, *sentences: str
    ) -> Finding:
        share = min(share, 1.0)
        message = " ".join(filter(None, sentences))
        return Finding(kind, message, round(share, 4), cause, where, self._per_step(share))

    def _per_step(self, share: float) -> int | None:
        steps = self.report.steps
        return round(share * steps.mean_ns) if steps and self.steady.uses_steps else None


def _outer(path: str) -> str:
    return path.rpartition(SEPARATOR)[0]


def inside(where: str | None, words: str = "mainly in") -> str:
    return f", {words} {quoted(where)}" if where else ""
