"""Why a segment, or the whole recording, ended."""

from enum import Enum


class Ending(Enum):
    """Each has its words, and a kind: `slot`, `limit`, `done` or `failed`."""

    DEADLINE = "slot", "its time is up"
    CAPTURE = "slot", "the capture is over"
    SLOT = "slot", "a slot came"
    FAIR_SHARE = "slot", "someone else was waiting"
    HOLD = "slot", "a hold was set"
    CANCELLED = "slot", "its slot was cancelled"
    RESUMED = "slot", "someone else resumed AMPerf"
    SHUTDOWN = "slot", "the daemon is shutting down"
    LOST = "slot", "the daemon took the slot back"

    TEMP_SPACE = "limit", "TMPDIR was almost full"
    DISK_SPACE = "limit", "the disk had no space for a larger report"
    MAX_DISK = "limit", "the run's files were about to reach --max-disk"
    WRITE_TIME = "limit", "a longer one would take too long to write"
    PID_REUSE = "limit", "process ids were about to be reused, which nsys cannot record"
    SUSPENDED = "limit", "the recorder was suspended"

    DURATION = "done", "--duration is over"
    JOB_EXIT = "done", "the job ended"
    STOP = "done", "the run was stopped"
    CAPTURE_RANGE = "done", "nsys has stopped"
    MAX_SEGMENTS = "done", "--max-segments is reached"

    PROFILER_LOST = "failed", "nsys failed"
    ERROR = "failed", "the run failed"

    def __init__(self, kind: str, words: str) -> None:
        self.words = words
        self.is_about_slots = kind == "slot"
        self.is_final = kind in ("done", "failed")  # nothing is recorded after it
        self.is_planned = kind == "done" or self.name in ("DEADLINE", "CAPTURE", "SLOT")

    @property
    def ended_by(self) -> str:
        """As in the manifest."""
        return self.name.lower()

    @classmethod
    def of_slot(cls, reason: str) -> "Ending":
        return cls.__members__.get(reason.upper(), cls.LOST)
