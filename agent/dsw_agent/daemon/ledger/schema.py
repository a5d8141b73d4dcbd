"""The ledger's format. A change to it, or to `Checkpoint`, needs a new version and a migration."""

import sqlite3
from typing import Annotated

import msgspec

from dsw_agent.broker.effects import Outcome
from dsw_agent.broker.state import Cause, Holder, Memory
from dsw_agent.daemon.clock import Anchor
from dsw_agent.daemon.totals import Totals

FILE_NAME = "ledger.sqlite3"

# Each step makes one format from the format before it. A released step is never edited.
_STEPS = (
    """
    CREATE TABLE checkpoint (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL);
    CREATE TABLE gaps (
        id INTEGER PRIMARY KEY, cause TEXT NOT NULL, started REAL NOT NULL, ended REAL
    );
    CREATE INDEX gaps_by_end ON gaps (ended);
    CREATE TABLE slots (
        id INTEGER PRIMARY KEY, uid INTEGER NOT NULL, user TEXT NOT NULL, program TEXT NOT NULL,
        note TEXT NOT NULL, asked REAL NOT NULL, granted REAL, ended REAL, outcome TEXT
    );
    CREATE INDEX slots_by_asking ON slots (asked);
    CREATE TABLE gap_slots (
        gap INTEGER NOT NULL, slot INTEGER NOT NULL, PRIMARY KEY (gap, slot)
    ) WITHOUT ROWID;
    CREATE INDEX gap_slots_by_slot ON gap_slots (slot);
    """,
    """
    ALTER TABLE checkpoint ADD COLUMN crc32 INTEGER;
    ALTER TABLE gaps ADD COLUMN gpu_utilization REAL;
    ALTER TABLE slots ADD COLUMN gpus TEXT;
    """,
    "/* The checkpoint gains `pruned_until`, and its memory `planned_hold`. */",
)
VERSION = len(_STEPS)

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # Unix time
_Ratio = Annotated[float, msgspec.Meta(ge=0)]


class CheckpointRow(msgspec.Struct, array_like=True):
    id: int
    json: str
    crc32: int | None = None  # of `json`, since a changed digit is still valid JSON


class GapRow(msgspec.Struct, array_like=True):
    id: int
    cause: Cause
    started: _Time
    ended: _Time | None
    gpu_utilization: _Ratio | None = None  # the mean over all GPUs


class SlotRow(msgspec.Struct, array_like=True):
    id: int
    uid: int
    user: str
    program: str
    note: str
    asked: _Time
    granted: _Time | None
    ended: _Time | None
    outcome: Outcome | None
    gpus: str | None = None  # UUIDs with commas between them, or None for all


class Mean(msgspec.Struct, frozen=True):
    value: float | None = None
    count: int = 0

    def plus(self, sample: float) -> "Mean":
        return Mean(((self.value or 0) * self.count + sample) / (self.count + 1), self.count + 1)


class Checkpoint(msgspec.Struct):
    """The one row of `checkpoint`. Unlike the tables' Unix times, its instants are the broker's."""

    created: float
    anchor: Anchor | None = None
    memory: Memory = msgspec.field(default_factory=Memory)
    totals: Totals = msgspec.field(default_factory=Totals)
    gpu_utilization: Mean = Mean()  # in the open gap
    pruned_until: float = 0  # Unix time: the end of the last gap that retention has deleted


def version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def migrate(database: sqlite3.Connection, to_version: int = VERSION) -> None:
    """Create the tables or bring them up to date, in one transaction."""
    if steps := "".join(_STEPS[version_of(database) : to_version]):
        database.executescript(f"BEGIN; {steps} PRAGMA user_version = {to_version}; COMMIT;")


class _Format1Memory(msgspec.Struct):
    holder: Holder | None = None


class _Format1(msgspec.Struct):
    memory: _Format1Memory


def decode_checkpoint(text: str) -> Checkpoint:
    """Format 1 had one `holder`, and no `holders`."""
    checkpoint = msgspec.json.decode(text, type=Checkpoint)
    if holder := msgspec.json.decode(text, type=_Format1).memory.holder:
        checkpoint.memory.holders = {holder.request.id: holder}
    return checkpoint
