"""Disk space and writing time: whether a segment may begin, and when it must end.

A segment collects into TMPDIR, and its report is written into the run's folder afterwards.
"""

import math
import time
from collections import deque
from pathlib import Path

from dsw_agent.host.disk import Space
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.units import format_size

SMALLEST_REPORT_BYTES = 250_000
REACTION_SECONDS = 2  # from the decision to the end of collection, on a busy machine

_SMALLEST_TEMP_BYTES = 16e6
_FULL_BYTES = 1e6  # space is taken in pieces of about this size
_MEASURABLE_BYTES = 20e6  # a smaller segment says nothing about the speed of writing
_SECONDS_PER_BYTE = 13 / 506e6  # for NVTX ranges on two cores; other events are written faster
# Ten times the data costs about a tenth more time per byte. A shorter segment saves that, but pays
# the fixed cost of a report once more. So it records more only if that cost is under a tenth.
_FIXED_COSTS_WORTH_A_RESTART = 10


class Limits:
    """A segment may take `write_seconds` to write, and a `share` of the space that is left."""

    def __init__(
        self, folder: RunFolder, temp: Path, write_seconds: float = math.inf, share: float = 1
    ) -> None:
        self._folder, self._temp = folder, Space(temp)
        self._most_write_seconds, self._share = write_seconds, share
        self._history: deque[tuple[float, int]] = deque(maxlen=5)
        self._temp_was_full = False
        # First guesses, until a segment has been measured.
        self._fixed_seconds, self._seconds_per_byte = 1.0, _SECONDS_PER_BYTE
        self._report_per_byte = 1.0
        self._needed_bytes: float = SMALLEST_REPORT_BYTES  # for a segment worth its slot
        self._expected_bytes = self._growth_bytes = 0.0  # of the open segment's report and data

    def shortage(self) -> str | None:
        """What keeps a segment from beginning."""
        folder, temp = self._folder, self._temp
        if temp.left() < (needed := max(_SMALLEST_TEMP_BYTES, temp.reserve / 2)):
            return (
                f"TMPDIR, {temp.folder}, has {format_size(temp.free())} free and a segment needs "
                f"{format_size(temp.reserve + needed)}. Free some space there."
            )
        needed = min(self._share * folder.max_bytes / 2, self._needed_bytes)
        if folder.space.left() < needed:
            return f"the disk that holds {folder.path} is nearly full. Free some space there."
        if self._allowed_bytes() < needed:
            return f"{folder.path} has reached {folder.limit_in_words()}. Move some reports out."
        return None

    def reason_to_end(self, collected_bytes: int) -> Ending | None:
        now = time.monotonic()
        if not self._history or now >= self._history[-1][0] + 0.1:
            self._history.append((now, collected_bytes))
        then, before = self._history[0]
        self._growth_bytes = (collected_bytes - before) / max(now - then, 0.1) * REACTION_SECONDS
        self._expected_bytes = (collected_bytes + self._growth_bytes) * self._report_per_byte
        worthwhile = _FIXED_COSTS_WORTH_A_RESTART * self._fixed_seconds
        # What was collected is copied before any of it is freed.
        if (
            self.full_temp()
            or self._share * self._temp.left() < collected_bytes + self._growth_bytes
        ):
            return Ending.TEMP_SPACE
        on_disk, allowed = self._share * self._folder.space.left(), self._allowed_bytes()
        if self._expected_bytes > min(on_disk, allowed):
            return Ending.DISK_SPACE if on_disk < allowed else Ending.MAX_DISK
        if collected_bytes * self._seconds_per_byte > max(self._most_write_seconds, worthwhile):
            return Ending.WRITE_TIME
        return None

    def temp_is_critical(self) -> bool:
        """Whether the job is about to find TMPDIR full."""
        return bool(self.full_temp()) or self._temp.free() < self._temp.reserve / 4

    def full_temp(self) -> str | None:
        """The cause in words, if TMPDIR has been seen full during this segment."""
        self._temp_was_full = self._temp_was_full or self._temp.free() < _FULL_BYTES
        return f"TMPDIR, {self._temp.folder}, was full" if self._temp_was_full else None

    def bytes_for_exports(self) -> float:
        """Reports come first, since an export can be made again."""
        return self._folder.spare_bytes() - max(self._expected_bytes, self._needed_bytes)

    def write_seconds(self, collected_bytes: int) -> float:
        return self._fixed_seconds + collected_bytes * self._seconds_per_byte

    def learn(self, collected_bytes: int, report_bytes: int, write_seconds: float) -> None:
        """Ends a segment. Time that the data cannot explain is a fixed cost, as for CPU symbols."""
        self._history.clear()
        self._expected_bytes, self._temp_was_full = 0, False
        if not (collected_bytes and report_bytes):
            return
        self._report_per_byte = 1.5 * report_bytes / collected_bytes
        self._needed_bytes = max(SMALLEST_REPORT_BYTES, self._growth_bytes * self._report_per_byte)
        if collected_bytes > _MEASURABLE_BYTES:
            seconds = max(write_seconds - 1, write_seconds / 2)
            self._seconds_per_byte = min(_SECONDS_PER_BYTE, seconds / collected_bytes)
        self._fixed_seconds = max(0.5, write_seconds - collected_bytes * self._seconds_per_byte)

    def _allowed_bytes(self) -> float:
        return self._share * self._folder.max_bytes - self._folder.size_bytes()
