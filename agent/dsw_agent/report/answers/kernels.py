"""Which kernel is worth tuning, what limits it, and what is the ncu line for it?"""

import re
import shlex
from typing import Any

from msgspec.structs import asdict

from dsw_agent.report.answers.recording import Recording
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.kernel_classes import is_communication
from dsw_agent.report.model import JOB, Bandwidth, CountedKernel, Timing, TopKernel
from dsw_agent.report.names import function_name

LAUNCHES_PROFILED = 3
MAX_LAUNCHES_SKIPPED = 20
_BUDGET_NS = 5 * 10**9
_FULL_SET_RUNS = 40  # about how often ncu runs a launch again to collect all metrics
# Words and numbers, but no namespaces and no casts: ncu can leave both out of a name.
_TOKEN = re.compile(r"\(\w[\w ]*\)(?=-?\d)|\w+::|(\w+)", re.ASCII)


def bandwidths(recording: Recording) -> list[Bandwidth]:
    rows = [row for key, traffic in recording.traffic.items() for row in traffic.bandwidths(*key)]
    return sorted(rows, key=lambda row: (-row.total_ns, row.name, row.gpu))


def with_counters(kernel: Timing, recording: Recording) -> CountedKernel:
    """ncu's DRAM values, as means weighted by duration."""

    def mean(column: str) -> float | None:
        counters = (part.summary.counters.get(kernel.name, {}) for part in recording.parts)
        sums = [each[column] for each in counters if column in each]
        duration_ns = sum(ns for _, ns in sums)
        return (
            round(sum(weighted for weighted, _ in sums) / duration_ns, 2) if duration_ns else None
        )

    columns = CountedKernel.__struct_fields__[len(Timing.__struct_fields__) :]
    values: dict[str, Any] = {column: mean(column) for column in columns}
    return CountedKernel(**asdict(kernel), **values)


def top(kernels: list[Timing], dram: list[Bandwidth], steady: SteadyState) -> TopKernel | None:
    """The kernel with the most time, unless that was start-up. ncu hangs on those of NCCL."""

    totals = steady.kernel_totals("total")

    def steady_ns(kernel: Timing) -> int:
        return totals[kernel.name]

    candidates = [kernel for kernel in kernels if not is_communication(kernel.name)]
    if not candidates:
        return None
    most_ns = max(map(steady_ns, candidates))
    kernel = next(kernel for kernel in candidates if 2 * steady_ns(kernel) >= most_ns)
    words = ["dsw-agent", "profile", "--", "ncu", "--target-processes", "all"]
    words += name_filter(kernel.name, [each.name for each in kernels])
    words += [*_amount(kernel, max(len(steady.tracks), 1)), "--kill", "yes", JOB]
    return TopKernel(
        name=kernel.name,
        share=round(min(1.0, steady_ns(kernel) / max(steady.span_ns, 1)), 4),
        limited_by=next((row.limited_by for row in dram if row.name == kernel.name), None),
        ncu_command=shlex.join(words),
    )


def _amount(kernel: Timing, gpus: int) -> list[str]:
    """ncu's options for as many metrics and launches as take a few seconds."""
    launches = max(kernel.count // gpus, 1)
    affordable = int(_BUDGET_NS / max(kernel.mean_ns, 1))  # runs of the kernel
    # The first launches are warm-up. If too few are left, ncu waits for the job's end.
    skipped = min(MAX_LAUNCHES_SKIPPED, launches // 2, affordable)
    profiled = max(1, min(LAUNCHES_PROFILED, launches - skipped, affordable // _FULL_SET_RUNS))
    metrics = ["--set", "full"] if affordable >= _FULL_SET_RUNS else ["--section", "SpeedOfLight"]
    return [*metrics, "-s", str(skipped), "-c", str(profiled)]


def name_filter(name: str, names: list[str]) -> list[str]:
    """ncu's options for a short filter that matches this kernel and none of the others."""
    function = function_name(name)
    others = [other for other in names if other != name]
    if re.fullmatch(r"[A-Za-z_]\w*", function, re.ASCII) and function not in map(
        function_name, others
    ):
        return ["-k", function]

    tokens, rivals = _tokens(name), [re.findall(r"\w+", other, re.ASCII) for other in others]

    def matching(places: set[int]) -> list[list[str]]:
        return [rival for rival in rivals if _in_order([tokens[n] for n in sorted(places)], rival)]

    # Add the word that rules out the most others, for as long as that helps. Numbers come last,
    # since those of lambdas can differ from one demangler to the next.
    chosen = {tokens.index(function)} if function in tokens else set()
    rivals = matching(chosen)
    words = [place for place, token in enumerate(tokens) if not token.isdigit()]
    for places in (words, range(len(tokens))):
        while rivals and places:
            left, best = min((len(matching({*chosen, place})), place) for place in places)
            if left == len(rivals):
                break
            chosen.add(best)
            rivals = matching(chosen)
    if rivals or not chosen:
        pattern = "^" + re.sub(r"[^\w :,<>&]", _literal, name) + "$"
    else:
        pattern = ".*".join(rf"\b{tokens[n]}\b" for n in sorted(chosen))
    return ["--kernel-name-base", "demangled", "-k", f"regex:{pattern}"]


def _tokens(name: str) -> list[str]:
    return [token for token in _TOKEN.findall(name) if token]


def _in_order(wanted: list[str], tokens: list[str]) -> bool:
    remaining = iter(tokens)
    return all(token in remaining for token in wanted)


def _literal(match: re.Match[str]) -> str:
    return f"\\{match[0]}" if match[0].isprintable() else "."
