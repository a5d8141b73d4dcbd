"""Checks a stored ledger from end to end, and loads its checkpoint. It never changes the file."""

import contextlib
import sqlite3
import time
import zlib
from pathlib import Path

import msgspec

from dsw_agent.daemon.ledger import schema
from dsw_agent.daemon.ledger.reading import connect
from dsw_agent.daemon.ledger.schema import VERSION, Checkpoint
from dsw_agent.errors import AgentError

_MAX_VERSION = 999  # a higher number is a damaged header, not a newer dsw-agent
_WRITE_VERSION_OFFSET = 18  # in SQLite's header
_BATCH_ROWS = 2000
_DAMAGE_WORDS = ("no such ", "Could not decode", "unsupported file format")


class DamagedError(Exception):
    checkpoint: Checkpoint | None = None  # if the damage is elsewhere


def is_damage(error: Exception) -> bool:
    """As against a full, locked or read-only disk, which may pass."""
    if isinstance(error, sqlite3.OperationalError):
        return str(error).startswith(_DAMAGE_WORDS)
    return type(error) is sqlite3.DatabaseError or not isinstance(error, sqlite3.Error | OSError)


def load(path: Path) -> Checkpoint | None:
    """What was last written, if anything. This process must not have the file open."""
    checkpoint = None
    try:
        if not path.exists():
            return None
        # With no write-ahead log to replay, SQLite need make no file, so a full disk is no bar.
        log = Path(f"{path}-wal")
        options = "mode=ro" if log.exists() and log.stat().st_size else "immutable=1"
        with connect(path, options) as database:
            version = _version(path, database)
            if not version and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                return None
            checkpoint = _checkpoint(database)
            _check_tables(database, version)
            if checkpoint and version < 3:
                checkpoint.pruned_until = _pruned_until(database, checkpoint)
        _check_header(path)
    except (DamagedError, sqlite3.Error, OSError, UnicodeError, msgspec.DecodeError) as error:
        if not is_damage(error):
            raise AgentError(f"cannot read the ledger {path}: {error}.") from None
        damage = DamagedError(str(error)[:200])
        damage.checkpoint = checkpoint
        raise damage from None
    return checkpoint


def _version(path: Path, database: sqlite3.Connection) -> int:
    version = schema.version_of(database)
    if VERSION < version <= _MAX_VERSION:
        raise AgentError(
            f"the ledger {path} has format {version}, from a newer dsw-agent; this one reads "
            f"format {VERSION}.\nUpgrade, or set another `state_dir`. The file was not changed."
        )
    return version


def _checkpoint(database: sqlite3.Connection) -> Checkpoint | None:
    if not (row := database.execute("SELECT * FROM checkpoint").fetchone()):
        return None
    stored = msgspec.convert(row, schema.CheckpointRow)
    if stored.crc32 not in (None, zlib.crc32(stored.json.encode())):
        raise DamagedError("the checkpoint does not match its checksum")
    return schema.decode_checkpoint(stored.json)


def _pruned_until(database: sqlite3.Connection, checkpoint: Checkpoint) -> float:
    """Formats 1 and 2 do not say. Gaps count from 1, so a higher first id shows a deletion."""
    oldest = database.execute("SELECT id, started FROM gaps ORDER BY id LIMIT 1").fetchone()
    id_, started = oldest or (checkpoint.memory.last_gap_id + 1, time.time())
    return float(started) if id_ > 1 else 0


def _check_tables(database: sqlite3.Connection, version: int) -> None:
    if not 1 <= version <= VERSION:
        raise DamagedError(f"its format number is {version}")
    with contextlib.closing(sqlite3.connect(":memory:")) as model:
        schema.migrate(model, version)
        if not _definitions(model) <= _definitions(database):
            raise DamagedError("its tables are not defined as they should be")
    if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise DamagedError(verdict)
    for table, rows_type in (("gaps", list[schema.GapRow]), ("slots", list[schema.SlotRow])):
        cursor = database.execute(f"SELECT * FROM {table}")
        while rows := cursor.fetchmany(_BATCH_ROWS):
            msgspec.convert(rows, rows_type)


def _definitions(database: sqlite3.Connection) -> set[tuple[object, ...]]:
    rows = database.execute("SELECT type, name, tbl_name, sql FROM sqlite_master")
    return {(*names, "".join(str(sql).split())) for *names, sql in rows}


def _check_header(path: Path) -> None:
    """SQLite reads a file whose write version it does not know, but refuses every write."""
    with path.open("rb") as file:
        file.seek(_WRITE_VERSION_OFFSET)
        if file.read(1) > b"\x02":
            raise DamagedError("its header is not valid")
