"""May a build pass? The answer for `--fail-if-slower`."""

from dsw_agent.errors import UsageError
from dsw_agent.report.model import Comparison


def failure(comparison: Comparison, percent: float) -> str | None:
    """Why the build fails, if it does. A gate that cannot judge must not pass."""
    if (step := comparison.steps) is None:
        raise UsageError("--fail-if-slower cannot compare these runs: both must have steps.")
    if not comparison.conclusive:
        raise UsageError(
            "--fail-if-slower cannot compare these runs: each must have three steps or more after "
            "start-up. Record for longer."
        )
    if step.significant and step.after_ns > step.before_ns * (1 + percent / 100):
        return f"the mean step is {step.change_percent}% slower, and the limit is {percent:g}%."
    return None
