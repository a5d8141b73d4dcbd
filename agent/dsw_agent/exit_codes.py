"""The exit codes of the command line.

`run` and `profile` return their command's code, so their own codes are those that commands avoid.
"""

FAILED = 1
USAGE = 2
SLOWER = 3  # `report --fail-if-slower`

NO_SLOT = 75  # none came within --wait
STOPPED = 124  # the slot ran out, or the slot or the request was cancelled
AGENT_FAILED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127

_SIGNAL_BASE = 128
_BY_ERROR_CODE = {
    "timeout": NO_SLOT,
    "cancelled": STOPPED,
    "not_executable": NOT_EXECUTABLE,
    "not_found": NOT_FOUND,
}


def for_error(error_code: str) -> int:
    """What `run` and `profile` exit with after an AgentError with this `code`."""
    return _BY_ERROR_CODE.get(error_code, AGENT_FAILED)


def for_signal(number: int) -> int:
    return _SIGNAL_BASE + number


def from_returncode(returncode: int) -> int:
    """For signal N, Python says -N and a shell says 128 + N."""
    return for_signal(-returncode) if returncode < 0 else returncode


def signal_of(exit_code: int) -> int | None:
    """The signal that a shell would report with this code."""
    return exit_code - _SIGNAL_BASE if exit_code > _SIGNAL_BASE else None
