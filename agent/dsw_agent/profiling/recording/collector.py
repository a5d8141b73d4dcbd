"""What the loop needs of a profiler."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.protocol import Message


class Outcome(NamedTuple):
    """What the loop knows of a segment that has ended."""

    segment: Segment
    ending: Ending
    why: str  # the ending in words
    in_slot: bool
    damage: str | None  # why its report cannot be trusted
    wants_findings: bool
    tell_captures: Callable[[Message], None]  # of its report; any thread may call it


class Collector(Protocol):
    """Only the loop calls these, in the order in which they stand. It does all the waiting."""

    needs_slot: bool = True

    def final_ending(self) -> Ending | None:
        """Why it will record no more."""

    def may_retry(self) -> bool:
        """Whether the run goes on after a failure."""
        return True

    def idle(self) -> None:
        """Called between segments, once the run no longer waits for its first slot."""
        return

    def start(self, segment: Segment, deadline: float | None, margin: float) -> None:
        """Returns once it collects. Without a slot, `deadline` is None.

        Raises AgentError. After the code `again`, and for a while after `busy`, it is called again.
        """

    def await_readiness(self) -> None:
        """Returns once a capture would lose none of its first events."""
        return

    def collected_bytes(self) -> int:
        """The space in TMPDIR that the open segment takes."""

    def watch(self) -> Ending | None:
        """Why the open segment must end."""

    def should_go_on(self) -> bool:
        """Whether an ending that can wait should do so."""
        return False

    def stop(self) -> bool:
        """Called until it says that the counters are free."""

    def is_written(self) -> bool: ...

    def kill(self, because: str) -> None:
        """The last resort, if one of the two above takes too long."""

    def finish(self, outcome: Outcome) -> int:
        """Settles the segment in the manifest, now or soon. Returns the size of its reports."""

    def close(self) -> None:
        """Returns once all segments are settled."""
